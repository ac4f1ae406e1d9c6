"""Synthetic clinic notes, for trying the command without data. They describe nobody."""

import random

_CASES = [
    ("a dry cough", "viral bronchitis", "rest and fluids"),
    ("a sore throat", "tonsillitis", "a course of penicillin"),
    ("lower back pain", "a muscle strain", "ibuprofen and stretching"),
    ("an itchy rash", "contact dermatitis", "a steroid cream"),
    ("headaches", "migraine", "sumatriptan as needed"),
    ("wheezing at night", "mild asthma", "an inhaler"),
    ("heartburn", "acid reflux", "omeprazole before breakfast"),
    ("a swollen ankle", "a sprain", "ice and a support bandage"),
]


def synthetic_notes(count: int, seed: int) -> list[str]:
    chance = random.Random(seed)
    notes = []
    for _ in range(count):
        complaint, finding, plan = chance.choice(_CASES)
        note = f"Patient, {chance.randint(18, 90)}, reports {complaint} for {chance.randint(2, 9)} days."
        note += f" Assessment: {finding}. Plan: {plan}."
        notes.append(note + chance.choice(["", " Review in a week.", " Return if it worsens."]))
    return notes
