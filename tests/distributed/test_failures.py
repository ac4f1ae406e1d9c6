"""What goes wrong on one rank ends the step on all, and replicas that have parted are noticed."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from dpgrad import PrivacyError, checks
from dpgrad.distributed import Topology
from tests.support import layouts, loops, models, reference
from tests.support.loops import PLAIN, UPDATES, Program, cross_entropy
from tests.support.ranks import run_on_ranks


def sharded(model):
    return fully_shard(model, mesh=layouts.everyone())


def on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def coupled(model, batch):
    return cross_entropy(model, batch).sqrt()


def without_tensors(model, batch):
    return model(3)


def crashing(model, batch):
    cross_entropy(model, batch)
    raise KeyError("lost")


def check_a_plain_loop_that_catches_refusals(parallelise, faulty, limit):
    program, messages = (
        Program(PLAIN, loops.table(8), parallelise(loops.classifier()), max_physical_batch_size=limit),
        [],
    )
    for epoch in range(4):
        try:
            program.train(faulty if (epoch, dist.get_rank()) == (1, 1) else cross_entropy)
        except PrivacyError as error:
            messages.append(str(error))
    assert len(messages) == 1 and on_all_ranks(messages) == [messages] * 2
    torch.testing.assert_close(
        program.sums, [loops.as_alone(loops.classifier(), cross_entropy, loops.table(8))] * 3
    )


def check_a_crash_in_updates(parallelise):
    program = Program(UPDATES, loops.table(8), parallelise(loops.classifier())).train()
    with pytest.raises(KeyError if dist.get_rank() else RuntimeError, match="'lost'"):
        program.train(
            lambda *given: (crashing if dist.get_rank() and len(given[1]["y"]) > 2 else cross_entropy)(*given)
        )
    torch.testing.assert_close(*program.train().sums)


def check_steps_that_are_void_on_all_ranks():
    for first in (checks.Verdict(), checks.Verdict("Only this step is unsound.")):
        model = layouts.ddp(loops.classifier())
        program = Program(PLAIN, loops.table(8), model, batch_size=7, noise_multiplier=1.0).train()
        verdict = checks.Verdict("It was unsound.", earlier=True) if dist.get_rank() else first
        with (
            mock.patch.object(checks, "verdict", return_value=verdict),
            pytest.raises(PrivacyError, match="no finite"),
        ):
            program.train()
        assert on_all_ranks(program.epsilon) == [float("inf")] * 2


def check_replicas(loop):
    def load(model):
        model.load_state_dict(start)

    def write_unseen(model):
        next(model.parameters()).data.add_(0.01)

    for change, steps in ((load, 2), (write_unseen, 3)):
        program = Program(loop, loops.table(8), layouts.ddp(loops.classifier()), lr=10.0)
        start = copy.deepcopy(program.model.state_dict())
        program.train(epochs=steps)
        if dist.get_rank() == 0:
            change(program.model)
        with pytest.raises(PrivacyError, match=r"copies of `\d.(weight|bias)` differ"):
            program.train()
        for parameter in program.model.parameters():
            dist.broadcast(parameter.data, 0)
        assert program.train().optimizer.steps == steps + 1


def check_the_card_of_object_collectives():
    topology = Topology(layouts.ddp(loops.classifier()))
    with (
        mock.patch.object(Topology, "device", torch.device("cuda", 3)),
        mock.patch.object(torch.cuda, "device") as card,
    ):
        assert topology.from_first(dist.get_rank()) == 0
    card.assert_called_once_with(torch.device("cuda", 3))


def check_prefetching():
    """Each pass gathers the first block while it works on the second."""
    made = reference.made_private(layouts.by_block(models.llama()), models.tokens(), strategy="two_pass")
    reference.run_epoch(*made, models.own_loss)
    reference.run_epoch(*made, models.own_loss)
    with mock.patch.object(
        FSDPParamGroup, "_prefetch_unshard", wraps=FSDPParamGroup._prefetch_unshard
    ) as spy:
        reference.run_epoch(*made, models.own_loss)
    first = made[0].model.layers[0]
    assert sum(call.args[0].modules == (first,) for call in spy.call_args_list) == 2


def check_all():
    for parallelise, faulty, limit in [
        (layouts.ddp, coupled, None),
        (layouts.ddp, without_tensors, 2),
        (sharded, coupled, 2),
        (sharded, without_tensors, None),
    ]:
        print(parallelise.__name__, faulty.__name__)
        check_a_plain_loop_that_catches_refusals(parallelise, faulty, limit)
    check_a_crash_in_updates(layouts.ddp)
    check_a_crash_in_updates(sharded)
    check_steps_that_are_void_on_all_ranks()
    check_replicas(PLAIN)
    check_replicas(UPDATES)
    check_the_card_of_object_collectives()
    check_prefetching()


def test_two_ranks():
    run_on_ranks(check_all, 2, timeout=100)
