"""Dealing the limit: the arithmetic, and the ledger over real connections."""

import random
from multiprocessing import Pipe

from cases import seeds
from hypothesis import given
from hypothesis import strategies as st

from outsize.runtime.process_tree import Usage
from outsize.supervisor import messages
from outsize.supervisor.ledger import Account, deal
from outsize.supervisor.messages import Offer, Status
from outsize.supervisor.shares import WORKING_ROOM, Claim, divide

MIB = 2**20
sizes = st.integers(0, 4000).map(MIB.__mul__)


@given(sizes, st.lists(st.builds(Claim, st.just(0), sizes, sizes, sizes), min_size=1, max_size=6))
def test_the_shares_use_up_the_room_and_no_more(room, claims):
    shares = divide(room, claims)
    assert room - len(claims) <= sum(shares) <= room
    assert min(shares) >= min(WORKING_ROOM, room // len(claims))


def test_a_request_comes_before_a_need_and_a_need_before_a_wish():
    claims = [Claim(wanted=900 * MIB), Claim(asked=300 * MIB), Claim(asked=300 * MIB), Claim(needed=100 * MIB)]
    shares = [round(each / MIB) for each in divide(500 * MIB, claims)]
    assert shares == [84, 300, 16, 100]


@given(seeds)
def test_members_that_fill_their_caps_and_accept_late_never_pass_the_limit(seed):
    choices, limit = random.Random(seed), 1000 * MIB
    members = []
    for pid in range(4):
        near, far = Pipe()
        account = Account(near, Status(pid, stage="running"))
        members.append({"account": account, "end": far, "held": 100 * MIB, "cap": 100 * MIB, "offer": None})
    granted = 0
    for _ in range(300):
        for each in members:
            each["account"].measure(Usage(each["held"], each["held"]))
        deal([each["account"] for each in members], limit)
        each = choices.choice(members)
        account = each["account"]
        while each["end"].poll():
            each["offer"] = messages.receive(each["end"], Offer)
            granted += each["offer"].is_answer
        if offer := each["offer"]:
            each["cap"] = offer.cap_bytes
            account.hear(account.status._replace(accepted=offer.number, asks_for=None))
        each["held"] = choices.choice([100 * MIB, max(100 * MIB, each["cap"])])
        if not account.request and choices.random() < 0.2:
            account.hear(account.status._replace(asks_for=choices.randint(100, 800) * MIB, is_needed=True))
        assert sum(max(each["held"], each["cap"]) for each in members) <= limit
    assert granted
