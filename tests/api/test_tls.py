import socket
import ssl

import httpx
import pytest
import trustme

from keepgate.core.errors import KeepgateError
from keepgate_loadtest.child import ChildGateway
from support.gateway import own, write_config

CONFIGS = {"serve": {"policy": {"high": 0.8}}, "hub": {}}


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    return authority


def with_tls(folder, command, key="key.pem"):
    flags = ["--ssl-certfile", str(folder / "cert.pem"), "--ssl-keyfile", str(folder / key)]
    config = write_config(folder / "config.yaml", CONFIGS[command])
    return ChildGateway(config, arguments=flags, command=command)


@pytest.mark.parametrize("command", CONFIGS)
def test_it_serves_https_with_the_same_limits(tmp_path, authority, command):
    authority.configure_trust(trust := ssl.create_default_context())
    with with_tls(tmp_path, command) as server:
        url = f"https://127.0.0.1:{server.port}"
        assert f"listening on {url}" in server.log_path.read_text()
        with httpx.Client(base_url=url, verify=trust, trust_env=False) as http:
            assert http.get("/readyz").status_code == 200
            assert http.get("/readyz", headers={"a": "b" * 40_000}).status_code == 431
            if command == "serve":
                assert http.post("/v1/predict", json=own("a", 0.9)).json()["outcome"] == "kept"
        with socket.create_connection(("127.0.0.1", server.port)) as plain:
            plain.sendall(b"GET /readyz HTTP/1.1\r\nhost: x\r\n\r\n")
            assert not plain.recv(100).startswith(b"HTTP")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["absent.pem", "cert.pem"])
def test_a_key_that_cannot_be_used_is_named(tmp_path, authority, key):
    with pytest.raises(KeepgateError, match=f"{key} cannot be used for TLS") as caught:
        with_tls(tmp_path, "serve", key).start()
    assert "Traceback" not in str(caught.value)
