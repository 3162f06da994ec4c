"""Times the sides of a comparison in alternating order, so that the machine's drift falls on all of them."""


def in_order(sides, number):
    """Return the sides as round `number` takes them: every other round goes backwards."""
    return list(sides)[:: -1 if number % 2 else 1]


def take_turns(sides, rounds, measure):
    """Call `measure(side)` once a round for each side, and return each side's results."""
    results = {side: [] for side in sides}
    for number in range(rounds):
        for side in in_order(sides, number):
            results[side].append(measure(side))
    return results
