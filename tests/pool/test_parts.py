"""The pool's parts that need no second process: messages, encryption, dealing and rates."""

import contextlib
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.pool import messages
from deltafin.pool.dealing import NO_LINK, Dealer, Gauge, Holder, LinkSpeed, Rates
from deltafin.pool.greeting import Cipher, Exchange, LinkLost
from deltafin.pool.messages import Failed, Rows

ROW_BYTES = 14336
RATES = Rates(read_s=5e-3, expert_s=5e-4, row_s=1e-4)
ONE_TOKEN = dict.fromkeys(range(16), 1)


@given(st.integers(0, 2**63), st.lists(st.integers(0, 2**31 - 1)), st.binary().map(lambda data: data * 4))
def test_a_message_keeps_every_bit(job, numbers, floats):
    sent = Rows(job, np.array(numbers), np.array(numbers[::-1]), np.frombuffer(floats, np.float32))
    got = messages.decode(messages.encode(sent))
    assert (type(got), got.job, got.experts.tolist(), got.counts.tolist()) == (Rows, job, numbers, numbers[::-1])
    assert got.values.tobytes() == floats


@given(
    st.sampled_from(["Rows", "Hello", "Beat", "Failed", "eval", 7, []]),
    st.lists(st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.text(max_size=2), max_size=5),
    st.binary(max_size=12),
    st.integers(0, 40),
)
def test_bytes_are_a_well_formed_message_or_are_refused(name, fields, payload, cut):
    header = json.dumps([name, *fields]).encode()
    whole = len(header).to_bytes(4, "little") + header + payload
    for data in (whole, whole[:cut], whole[cut:]):
        with contextlib.suppress(LinkLost):
            message = messages.decode(data)
            assert data == whole[: len(data)] and type(message).__name__ == name and len(message) == len(fields)


@pytest.mark.parametrize("header", ['["Probe", true]', '["Probe", "1"]', '["Echo", -1]', '["Echo", 2]', "[" * 9000])
def test_a_field_of_the_wrong_kind_is_refused(header):
    with pytest.raises(LinkLost):
        messages.decode(len(header).to_bytes(4, "little") + header.encode())


def test_a_workers_words_cannot_steer_the_terminal():
    assert messages.decode(messages.encode(Failed(1, 2, "a\x1b[2J\nb" * 9999))).sentence[:7] == "a?[2J?b"


def agree(head_secret=b"s" * 32, worker_secret=b"s" * 32, head_heard=b"said"):
    head, worker = Exchange(head_secret), Exchange(worker_secret)
    return head.keys(worker.opening, head_heard), worker.keys(head.opening, b"said")


def test_keys_are_fresh_and_need_the_same_secret_and_the_same_greeting():
    ours, theirs = agree()
    assert ours == theirs and len({*ours, *agree()[0]}) == 8
    for ours, theirs in (agree(head_secret=b"t" * 32), agree(head_heard=b"sayd")):
        assert not set(ours) & set(theirs)


@pytest.mark.parametrize("fault", ["changed", "repeated", "dropped", "reflected"])
def test_an_encrypted_message_shows_nothing_and_opens_only_in_its_place(fault):
    keys = agree()[0]
    head, worker = Cipher(keys.to_worker, keys.to_head), Cipher(keys.to_head, keys.to_worker)
    first, second, third = (head.encrypt(b"the same words") for _ in range(3))
    assert b"words" not in first and len({first, second, third}) == 3 and worker.decrypt(first) == b"the same words"
    own = [worker.encrypt(b"the same words") for _ in range(2)]
    wrong = {"changed": bytes([second[0] ^ 1]) + second[1:], "repeated": first, "dropped": third, "reflected": own[1]}
    with pytest.raises(LinkLost):
        worker.decrypt(wrong[fault])


def holder(held=range(16), cached=(), rates=RATES, link=NO_LINK):
    return Holder(np.isin(np.arange(16), list(held)), set(cached), rates, link)


def hands(rows=ONE_TOKEN, dealer=None, **holders):
    return Counter((dealer or Dealer(ROW_BYTES)).deal(rows, holders).values())


@given(st.lists(st.sets(st.integers(0, 15)), max_size=4), st.dictionaries(st.integers(0, 15), st.integers(1, 500)))
def test_each_expert_goes_to_one_machine_that_holds_it(holdings, rows):
    dealt = Dealer(ROW_BYTES).deal(rows, {number: holder(held) for number, held in enumerate(holdings)})
    assert dealt.keys() == rows.keys() & set().union(*holdings)
    assert all(expert in holdings[number] for expert, number in dealt.items())


def test_equal_machines_get_equal_hands_and_a_faster_drive_gets_more():
    near = LinkSpeed(3e-4, 1e9)
    assert set(hands(a=holder(), b=holder(link=near), c=holder(link=near), d=holder(link=near)).values()) == {4}
    assert hands(fast=holder(), slow=holder(rates=RATES._replace(read_s=15e-3))) == {"fast": 12, "slow": 4}


def test_a_spare_copy_takes_what_evens_the_load():
    assert hands(busy=holder(), spare=holder(held=range(10))) == {"busy": 8, "spare": 8}


def test_a_cached_expert_stays_where_it_is():
    dealt = Dealer(ROW_BYTES).deal(ONE_TOKEN, {"a": holder(), "b": holder(cached=range(4))})
    assert [dealt[expert] for expert in range(4)] == ["b"] * 4 and Counter(dealt.values()) == {"a": 6, "b": 10}


def test_a_slow_link_matters_in_a_prefill_and_not_for_a_token():
    gigabit = LinkSpeed(3e-4, 1e8)
    quick = RATES._replace(row_s=2e-5)
    assert hands(head=holder(rates=quick), far=holder(rates=quick, link=gigabit))["far"] == 8
    assert (
        hands(dict.fromkeys(range(16), 2000), head=holder(rates=quick), far=holder(rates=quick, link=gigabit))["far"]
        < 3
    )


def test_a_head_that_streams_its_spine_takes_fewer():
    head = holder()
    head.reading_s = 8 * RATES.read_s
    assert hands(head=head, worker=holder()) == {"head": 4, "worker": 12}


def test_a_machine_that_was_slow_once_is_tried_again_but_rarely():
    dealer, slow = Dealer(ROW_BYTES), RATES._replace(read_s=1.0)
    assert 1 <= sum(hands(dealer=dealer, a=holder(), b=holder(rates=slow))["b"] for _ in range(600)) <= 3


def test_the_gauge_follows_a_drive_and_a_processor_that_change():
    reader = SimpleNamespace(busy_s=0.0, bytes_read=0)
    gauge = Gauge(RATES, reader, expert_bytes=1000)
    gauge.observe(0, 0, 0.0)
    assert gauge.rates == RATES
    for read_s, slowdown in ((0.02, 3), (0.001, 0.5)):
        for _ in range(60):
            reader.busy_s, reader.bytes_read = reader.busy_s + 4 * read_s, reader.bytes_read + 4000
            gauge.observe(4, 10, slowdown * RATES.running_s(4, 10))
        assert gauge.rates == pytest.approx((read_s, slowdown * RATES.expert_s, slowdown * RATES.row_s), rel=1e-3)
