"""Tokens, sessions, host names and TLS."""

import re
import ssl
import sys

import pytest
import trustme
from fastapi.testclient import TestClient

from rankpulse import server as assembly
from rankpulse.access.policy import Access
from rankpulse.alerts import config
from rankpulse.cli import main
from rankpulse.diagnosis.settings import Settings
from rankpulse.store import tokens
from tests.support.processes import RANKPULSE, wait_for
from tests.support.reports import post, report
from tests.support.server import Server
from tests.support.stage import Stage

# Written out, so that opening a route to more people takes a change here too.
OPEN = {"GET /healthz", "GET /signin", "POST /signin", "POST /signout"}
REPORTING = {
    "POST /api/v1/reports",
    "POST /api/v1/stops",
    "POST /api/v1/check-ins",
    "POST /api/v1/uploads",
}
OPERATING = {
    *(f"{method} /api/v1/jobs/{{job_id}}/mute" for method in ("PUT", "DELETE")),
    *(f"{method} /api/v1/incidents/{{incident_id}}/mute" for method in ("PUT", "DELETE")),
    "POST /api/v1/jobs/{job_id}/stacks",
    "POST /api/v1/jobs/{job_id}/ranks/{rank}/profile",
    "POST /api/v1/alerts/{alert_id}/resend",
}
HTML = {"Accept": "text/html"}
SAME_SITE = {"Origin": "http://testserver"}


@pytest.fixture
def secrets(database):
    with database.writing() as connection:
        return {
            s: tokens.create(connection, s, s, 0) for s in ("report", "read", "operate", "admin")
        }


@pytest.fixture
def guarded(database):
    app = assembly.create_app(database, Settings(), access=Access(tokens=True))
    with TestClient(app, follow_redirects=False) as client:
        yield client


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def test_every_route_admits_exactly_the_scopes_that_it_should(guarded, secrets):
    declared = [route for module in assembly.ROUTES for route in module.router.routes]
    routes = {f"{method} {route.path_format}" for route in declared for method in route.methods}
    described = guarded.app.openapi()["paths"]
    assert routes > {f"{m.upper()} {path}" for path in described for m in described[path]}
    assert routes > OPEN | REPORTING | OPERATING

    for route in sorted(routes - OPEN | {"GET /openapi.json", "GET /not-a-route"}):
        method, path = re.sub(r"\{\w+\}", "1", route).split()
        expected = {"admin", "report" if route in REPORTING else "read" if method == "GET" else ""}
        expected |= {"operate"} if method == "GET" or route in OPERATING else set()
        admitted = {
            scope
            for scope, secret in {**secrets, "forged": "rp_admin_x", "none": None}.items()
            if guarded.request(method, path, headers=secret and bearer(secret)).status_code
            not in (401, 403)
        }
        assert admitted == expected - {""}, route
    for path in ("/healthz", "/signin", "/static/base.css"):
        assert guarded.get(path).status_code == 200
    assert guarded.get("/static/%2e%2e/api/v1/jobs").status_code == 404


def test_the_browser_signs_in_for_a_cookie_that_scripts_cannot_read(guarded, secrets):
    asked = guarded.get("/jobs/7?world=2", headers=HTML)
    assert asked.headers["location"] == "../signin?next=jobs%2F7%3Fworld%3D2"

    reply = guarded.post(
        "/signin", data={"token": f" {secrets['read']}\n", "next": "jobs/7?world=2"}
    )

    assert reply.headers["location"] == "./jobs/7?world=2"
    cookie = reply.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and secrets["read"] not in cookie
    assert guarded.get("/api/v1/jobs").status_code == 200
    stolen = dict(guarded.cookies)
    guarded.post("/signout", headers=SAME_SITE)
    guarded.cookies.update(stolen)
    assert guarded.get("/api/v1/jobs").status_code == 401


@pytest.mark.parametrize(
    "wanted", ["//x.example", "/x", "https://x.example", "\\x", "a\r\nb: c", "../x"]
)
def test_signing_in_never_leads_off_the_site(guarded, secrets, wanted):
    reply = guarded.post("/signin", data={"token": secrets["read"], "next": wanted})

    assert reply.headers["location"] == "./"


@pytest.mark.parametrize("scope", ["read", "admin"])
def test_only_those_who_may_upload_are_offered_the_form(guarded, secrets, scope):
    page = guarded.get("/upload", headers=bearer(secrets[scope])).text

    assert ('id="upload"' in page, "may only read" in page) == (scope == "admin", scope == "read")


@pytest.mark.parametrize(("size", "status"), [(4096, 303), (4097, 413)])
def test_the_sign_in_form_has_a_size_limit(guarded, secrets, size, status):
    form = f"token={secrets['read']}&padding=".ljust(size, "x").encode()

    assert guarded.post("/signin", content=form).status_code == status
    guarded.cookies.clear()
    assert guarded.post("/signin", content=iter([form])).status_code == status  # With no length.


def test_a_report_token_cannot_sign_in(guarded, secrets):
    reply = guarded.post("/signin", data={"token": secrets["report"]})

    assert (reply.status_code, "set-cookie" in reply.headers) == (403, False)


def test_a_cookie_writes_only_from_our_own_pages(guarded, secrets):
    post_as_job = {"json": {"reports": [report()]}, "headers": bearer(secrets["report"])}
    guarded.post("/api/v1/reports", **post_as_job).raise_for_status()
    guarded.post("/signin", data={"token": secrets["admin"]})

    for headers, status in (
        (SAME_SITE, 200),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, 200),
        ({}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://testserver:8888"}, 403),
        ({"Sec-Fetch-Site": "same-site", **SAME_SITE}, 403),
    ):
        assert guarded.put("/api/v1/jobs/1/mute", headers=headers).status_code == status, headers


def test_a_revoked_token_loses_its_sessions_too(guarded, secrets, database_url, capsys):
    guarded.post("/signin", data={"token": secrets["read"]})
    assert guarded.get("/api/v1/jobs").status_code == 200

    assert main(["token", "revoke", "2", f"--db={database_url}"]) == 0

    wait_for(lambda: guarded.get("/api/v1/jobs").status_code == 401, "the session to end")
    assert guarded.get("/api/v1/jobs", headers=bearer(secrets["read"])).status_code == 401
    assert main(["token", "revoke", "9", f"--db={database_url}"]) == 1
    assert main(["token", "list", f"--db={database_url}"]) == 0
    listed = capsys.readouterr().out
    assert re.search(r"2 +read +1970-01-01 +20\d\d-", listed) and "rp_" not in listed


def test_a_token_is_not_made_in_a_database_that_no_server_uses(tmp_path, capsys):
    assert main(["token", "create", "--scope=read", f"--db={tmp_path}/typo.db"]) == 1
    assert "there is no database" in capsys.readouterr().err


def test_loopback_needs_no_token_but_refuses_foreign_hosts_and_sites(processes):
    server = Server(processes, "--allowed-hosts=Pulse.example")

    for host, status in (
        ("localhost:9", 200),
        ("[::1]:9", 200),
        ("pulse.example", 200),
        ("rebound.example", 403),
        ("127.0.0.1.rebound.example", 403),
        ("[", 403),
    ):
        assert server.http.get("/api/v1/jobs", headers={"Host": host}).status_code == status, host
    assert post(server.http).status_code == 200
    server.http.headers["Origin"] = "http://elsewhere.example"
    assert post(server.http).status_code == 403


def test_another_address_needs_tokens_which_the_first_start_prints_once(processes):
    # Its own network, so that the open address reaches nobody.
    script = f"""
        ip link set lo up
        {" ".join(RANKPULSE)} serve --host 0.0.0.0 > first.log &
        jobs=127.0.0.1:8600/api/v1/jobs
        ask() {{ curl -s -o /dev/null -w '%{{http_code}} ' --noproxy '*' "$@" $jobs; }}
        up() {{ until grep -q 'is at' $1; do sleep 0.1; done; }}
        up first.log
        ask; ask -H "Authorization: Bearer $(grep -o 'rp_admin.*' first.log)"
        kill $!; wait
        {" ".join(RANKPULSE)} serve --host 0.0.0.0 > second.log &
        up second.log; ask; kill $!; wait
        {" ".join(RANKPULSE)} serve --host 0.0.0.0 --no-auth > third.log &
        up third.log; ask -H 'Host: node7'; kill $!
    """
    process = processes.start(["unshare", "--map-root-user", "--net", "sh", "-c", script])

    assert process.wait(180) == 0
    assert re.findall(r"\b[24]0[01]\b", process.log.read_text()) == ["401", "200", "401", "200"]
    printed = re.findall(r"rp_\S+", (processes.folder / "first.log").read_text())
    assert len(printed) == 2 and "rp_" not in (processes.folder / "second.log").read_text()
    stored = b"".join(path.read_bytes() for path in processes.folder.glob("rankpulse.db*"))
    assert not any(secret.encode() in stored for secret in printed)


def test_given_tokens_work_are_never_printed_and_stay_revoked(processes):
    def status(secret):
        server.http.headers.update(bearer(secret))
        return post(server.http).status_code

    old, new = (f"rp_report_{letter * 32}" for letter in "ab")
    server = Server(processes, "--auth", f"--report-token={old}")
    (printed,) = re.findall(r"rp_\S+", server.process.log.read_text())
    assert printed.startswith("rp_admin_") and status(old) == 200
    assert server.http.get("/api/v1/jobs", headers=bearer(old)).status_code == 403

    server.kill()
    server = Server(processes, "--auth", f"--report-token={new}")
    assert (status(old), status(new)) == (200, 200)
    assert "works until `rankpulse token revoke 1`" in server.process.log.read_text()

    server.kill()
    assert main(["token", "revoke", "1", f"--db={processes.folder}/rankpulse.db"]) == 0
    server = Server(processes, "--auth", f"--report-token={old}")
    assert status(old) == 401 and "has been revoked" in server.process.log.read_text()


@pytest.mark.parametrize("secret", ["rp_admin_hush", "rp_read_" + "hush" * 8, "hush" * 12])
def test_a_given_token_must_be_long_and_name_its_scope(secret, capsys):
    assert main(["serve", "--port=0", f"--admin-token={secret}"]) == 2

    said = capsys.readouterr().err
    assert "must be rp_admin_" in said and "hush" not in said


def test_agents_verify_tls_and_accept_a_custom_authority(processes, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "s.pem"
    )
    trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    server = Server(processes, "--auth", "--tls-cert=s.pem", verify=trust)
    admin, reporting = re.findall(r"rp_\S+", server.process.log.read_text())
    server.http.headers.update(bearer(admin))
    careless = "import ssl; ssl._create_default_https_context = ssl._create_unverified_context"
    script = [sys.executable, "-c", f"{careless}; import rankpulse; rankpulse.step(1)"]

    def said(**variables):
        process = processes.start(script, {"RANKPULSE_SERVER": server.url, **variables})
        assert process.wait(60) == 0
        return process.log.read_text()

    assert "CERTIFICATE_VERIFY_FAILED" in said(RANKPULSE_TOKEN=reporting)
    assert "cannot use RANKPULSE_CA=none.pem" in said(RANKPULSE_CA="none.pem")
    assert "needs a token (HTTP 401): check RANKPULSE_TOKEN" in said(RANKPULSE_CA="ca.pem")
    assert server.jobs() == []
    said(RANKPULSE_CA="ca.pem", RANKPULSE_TOKEN=reporting)
    wait_for(server.jobs, "the job")


@pytest.mark.parametrize(("owner", "is_allowed"), [("ada", True), ("bob", False), ("", True)])
def test_an_operate_token_can_be_limited_to_one_owners_jobs(database, receiver, owner, is_allowed):
    receiver.answers = [(500, "", {})]
    Stage(database, *config.load(slack=receiver.url)).crash(job={"owner": "ada"})
    with database.writing() as connection:
        secret = tokens.create(connection, "", "operate", 0, owner)
    app = assembly.create_app(database, Settings(), access=Access(tokens=True))
    client = TestClient(app, headers=bearer(secret))

    for route in sorted(OPERATING):
        reply = client.request(*re.sub(r"\{\w+_id\}", "1", route).replace("{rank}", "0").split())
        assert reply.is_success == is_allowed, route
        assert is_allowed or reply.json()["error"] == "this token is only for the jobs of bob"
    assert client.get("/jobs/1").is_success
    assert client.delete("/api/v1/jobs/1").status_code == 403
