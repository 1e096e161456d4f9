from support.layer_cases import FAMILIES

CASES, QUICK_CASES = 25_000, 100


def seeds():
    return [family.case(0).data for family in FAMILIES[::20]]


mutations = []
