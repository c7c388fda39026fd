import json
import tomllib

import pytest

from jailer._base.errors import PolicyError
from jailer._egress.allowlist import Allowlist
from jailer._egress.decision import Refused, refusal
from jailer._policy.network import Rule
from jailer._policy.policy import Policy
from jailer._policy.seccomp.filters import compile_filter

NARROW = Rule("api.test", methods=["GET"], paths=["/v1"])


def refused_request(method, path):
    with pytest.raises(Refused) as caught:
        Allowlist((NARROW,)).check_request("api.test", 443, method, path)
    return caught.value.decision


@pytest.fixture
def suggested(cli):
    def run(box):
        code, text = cli("suggest", box.end())
        assert code == 0
        return tomllib.loads(text), text

    return run


def test_a_clean_run_needs_nothing(rig, suggested):
    box = rig()
    box.run(b"hi")
    assert suggested(box) == ({}, "# Nothing was denied in this record.\n")


def test_rules_are_added_for_just_what_was_refused(rig, suggested):
    box, allowlist = rig(allow_hosts=[NARROW]), Allowlist((NARROW,))
    for name, port in (("a.test", None), ("db.test", None), ("db.test", 5432)):
        box.recorder.network(allowlist.denial(name, port))
    box.recorder.network(refused_request("POST", b"/v1/items"))
    added = Rule("api.test", ports=[443], methods=["POST"], paths=["/v1/items"])
    rules = Policy.from_dict(suggested(box)[0]).allow_hosts
    assert rules == (NARROW, Rule("a.test"), Rule("db.test:5432"), added)


@pytest.mark.parametrize(
    "decision",
    [
        refused_request("POST", b"/*"),
        refused_request("POST", b"/a/..%2f..%2fb"),
        Allowlist().denial("*.test", None),
        Allowlist().denial('a.test"]\nwritable = ["/', None),
        Allowlist(disconnected=True).denial("a.test", None),
        refusal("a.test", 80, "the name leads to a private address", "name its address"),
    ],
)
def test_the_jail_cannot_talk_its_way_into_more(rig, suggested, decision):
    box = rig()
    box.recorder.network(decision)
    fields, text = suggested(box)
    assert fields == {} and "No change is offered" in text


def test_limits_are_doubled_from_the_value_in_force(rig, suggested):
    box = rig(pids=10, memory="100M", disk="60M")
    number = box.command(limits={"timeout": 1.5})
    for name in ("pids", "disk", "no_such_limit"):
        box.recorder.denial(number, "limit", name, "")
    box.finish(number, "timeout")
    assert suggested(box)[0] == {"pids": 20, "disk": "120M", "timeout": 3, "memory": "170M"}


def test_a_polled_disk_needs_consent_and_no_memory(rig, suggested):
    box = rig(storage="disk", allow_weaker=["pids"])
    box.recorder.denial(None, "limit", "disk", "")
    assert suggested(box)[0] == {"disk": "64G", "allow_weaker": ["pids", "disk"]}


@pytest.mark.parametrize(("user", "kept"), [("root", ["chroot"]), ("sandbox", [])])
def test_a_suggested_profile_keeps_chroot_for_root(rig, cli, user, kept):
    box = rig(user=user)
    box.recorder.denial(None, "syscall", "vmsplice", "")
    added = json.loads(cli("suggest", "--seccomp", box.end())[1])["syscalls"][-1]["names"]
    assert added == ["vmsplice", *kept]


def test_calls_that_no_profile_can_allow_are_only_explained(rig, suggested, cli):
    box = rig()
    for call in ("unshare", "ioctl", "mount", "syscall_999"):
        box.recorder.denial(None, "syscall", call, "")
    fields, text = suggested(box)
    assert fields == {} and text.count("the guard refuses") == 2 and "needs a capability" in text
    with pytest.raises(PolicyError, match="no refused call"):
        cli("suggest", "--seccomp", box.path)


def test_a_call_is_taken_out_of_a_profiles_refusals(rig, cli, tmp_path):
    profile = tmp_path / "profile.json"
    refusing = {"action": "SCMP_ACT_ERRNO", "names": ["sync", "bpf"]}
    profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [refusing]}))
    box = rig(seccomp=profile)
    box.recorder.denial(None, "syscall", "sync", "")
    profile.write_text(cli("suggest", "--seccomp", box.end())[1])
    assert json.loads(profile.read_text())["syscalls"] == [refusing | {"names": ["bpf"]}]
    assert compile_filter(str(profile), host_writable=False)


def test_an_altered_record_gets_no_suggestion(rig, cli):
    box = rig()
    box.recorder.network(Allowlist().denial("a.test", None))
    path = box.end()
    path.write_text(path.read_text().replace("a.test", "b.test"))
    with pytest.raises(PolicyError, match="broken"):
        cli("suggest", path)
