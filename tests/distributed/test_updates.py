"""`optimizer.updates` in every layout. What happens to one rank happens to all."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from dpgrad import PrivacyError
from tests.support import layouts, loops, models, reference
from tests.support.loops import ALONE, PLAIN, UPDATES, Program, cross_entropy, told
from tests.support.ranks import run_on_ranks
from tests.support.tiny import Net


def through_numpy(model, batch):
    return models.own_loss(model, batch | {"labels": torch.from_numpy(batch["labels"].numpy().copy())})


def out_of_memory_on_rank_0(model, batch):
    loss, rows = models.own_loss(model, batch), len(batch["labels"])
    if dist.get_rank() == 0 and rows > 2:
        raise torch.OutOfMemoryError("out of memory")
    return loss


def check_layouts(*names):
    batch = models.tokens(5)
    gradients = reference.record_gradients(models.one_block(), models.own_loss, batch)
    bound = reference.norms_of(gradients).median().item()
    expected = reference.clipped_sum(gradients, bound)
    cases = [(models.own_loss, None), (through_numpy, ALONE), (out_of_memory_on_rank_0, "out of memory")]
    for name in names:
        for loss, warning in cases:
            print(name, loss.__name__)
            model, optimizer, _ = reference.made_private(layouts.ALL[name](models.one_block()), batch, bound)
            with told() as messages:
                assert [update.step for _ in range(2) for update in optimizer.updates(loss)] == [1, 2]
            reference.assert_close({key: 5 * g for key, g in reference.gradients_of(model).items()}, expected)
            assert any(ALONE in message for message in messages) == (warning == ALONE)


@pytest.mark.parametrize("names", [("ddp", "by_block", "nested"), ("tensor", "sequence")], ids="+".join)
def test_two_ranks(names):
    run_on_ranks(check_layouts, 2, *names)


def test_four_ranks():
    run_on_ranks(check_layouts, 4, *layouts.ON_FOUR)


def check_one_ranks_trouble(parallelise):
    def coupled_on_rank_1(model, batch):
        loss = cross_entropy(model, batch)
        return loss.sqrt() if dist.get_rank() else loss

    def unfollowed_on_rank_1(model, batch):
        labels = torch.from_numpy(batch["y"].numpy().copy()) if dist.get_rank() else batch["y"]
        return cross_entropy(model, batch | {"y": labels})

    expected = loops.as_alone(loops.classifier(), cross_entropy, loops.table(9))
    program = Program(UPDATES, loops.table(9), parallelise(loops.classifier()))
    with pytest.raises(PrivacyError, match="couples the records"):
        program.train(coupled_on_rank_1)
    with pytest.warns(UserWarning, match=ALONE):
        program.train(unfollowed_on_rank_1)
    torch.testing.assert_close(program.sums, [expected])


def check_inputs_that_fsdp_casts():
    """Only NaN shows mixing behind a zero."""
    for loop, (dtype, share) in itertools.product(
        (PLAIN, UPDATES), ((torch.float64, 0), (torch.bfloat16, 1))
    ):
        model = Net(
            lambda s, x: s.body(x + s.share * x.mean(0)), body=loops.classifier(torch.float32), share=share
        )
        fully_shard(model, mesh=layouts.everyone(), mp_policy=MixedPrecisionPolicy(dtype))
        with pytest.raises(PrivacyError, match="mix"):
            Program(loop, loops.table(8, dtype=torch.float32), model).train()


def check_other_microbatches():
    limit = [32, 2][dist.get_rank()]
    program = Program(UPDATES, model=layouts.ddp(loops.classifier()), max_physical_batch_size=limit)
    with pytest.raises(PrivacyError, match="ranks disagree on the microbatches"):
        program.train()


def check_trouble():
    check_other_microbatches()
    warnings.simplefilter("ignore")
    check_one_ranks_trouble(layouts.ddp)
    check_one_ranks_trouble(lambda model: fully_shard(model, mesh=layouts.everyone()))
    check_inputs_that_fsdp_casts()


def test_ranks_refuse_and_slow_down_together_and_see_through_fsdps_casts():
    run_on_ranks(check_trouble, 2)


def check_parts():
    def in_turn(model, batch):
        body, head = model
        return torch.nn.functional.cross_entropy(head(body(batch["x"])), batch["y"])

    expected = loops.as_alone(loops.classifier(), cross_entropy, loops.table(7))
    for loop, sharded, limit in itertools.product((PLAIN, UPDATES), (False, True), (3, 7)):
        parts = torch.nn.ModuleList([loops.classifier()[:2], loops.classifier()[2]])
        for part in parts if sharded else ():
            fully_shard(part, mesh=layouts.everyone())
        model = parts if sharded else layouts.ddp(parts)
        program = Program(loop, loops.table(7), model, max_physical_batch_size=limit).train(in_turn, 2)
        torch.testing.assert_close(program.sums, [expected] * 2)


def test_parts_are_called_in_turn_on_two_ranks():
    run_on_ranks(check_parts, 2)
