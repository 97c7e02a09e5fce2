"""Files of tokens and certificates."""

import json
import subprocess

import wire

ROLES = {
    "node": {"role": "node"},
    "write": {"role": "write"},
    "read": {"role": "read"},
    "a": {"role": "write", "namespaces": ["a"]},
    "b": {"role": "write", "namespaces": ["b"]},
    "b-read": {"role": "read", "namespaces": ["b"]},
}


def token_of(name):
    return f"the-secret-token-of-{name}"


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


def write_grants(path, grants):
    def table(name, entry):
        settings = ({"tokens": [token_of(name)]} | entry).items()
        return f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings)

    replace(path, "".join(table(*grant) for grant in grants.items()))


def accepts(address, token, service=wire.MASTER):
    with wire.dial(address) as connection:
        return wire.prove(connection, service, token)


def certify(folder, name, authority=None):
    """Makes `name.pem` and `name.key`: an authority's, or with one those of this host."""
    command = f"openssl req -x509 -nodes -newkey ed25519 -subj /CN={name} -keyout {name}.key -out {name}.pem"
    if authority:
        command += f" -CA {authority}.pem -CAkey {authority}.key"
        command += " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
