"""Looks into a bundle as its receiver would, with no code of raykeeper's."""

import json
import tarfile
from fnmatch import fnmatchcase

KEY_LINE = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"
# Each secret, and a log's line that holds it.
PLANTED = {
    "AKIAIOSFODNN7PLANTED": "using {}",
    "wJalrXUtnFEMI/K7MDENG/bPxRfiCYPLANTEDKEY": "aws_secret_access_key = {}",
    "ghp_16C7e42F292c6912E7710c838347Ae178B4a": "cloning with {}",
    "tQ7vLm2Xc9RbN4kP": "Authorization: Bearer {}",
    "url-pass-51": "connecting to postgres://app:{}@db:5432/x",
    "flag-pass-62": "ray start --redis-password={} --head",
    "json-pass-73": '{{"user": "app", "password": "{}"}}',
    KEY_LINE: "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----",
    "customer-90210": "billing {}",
}
PATTERN = r"customer-\d+"
SECRET_LOG = "before\n" + "".join(line.format(secret) + "\n" for secret, line in PLANTED.items()) + "after\n"


class Bundle:
    def __init__(self, path):
        self.path = path
        with tarfile.open(path, "r:gz") as archive:
            self.files = {
                member.name.removeprefix("raykeeper-bundle/"): archive.extractfile(member).read()
                for member in archive
            }
        self.summary = self.files["summary.txt"].decode()
        self.manifest = json.loads(self.files["bundle.json"])

    def one(self, pattern):
        (data,) = (data for name, data in self.files.items() if fnmatchcase(name, pattern))
        return data

    def omitted(self, reason):
        found = (one for one in self.manifest["omissions"] if one["reason"] == reason)
        return "\n".join(f"{one['subject']}: {one['detail']}" for one in found)

    def causes(self):
        return [found["cause"] for found in json.loads(self.files["why.json"])["findings"]]

    def leaks(self, secrets):
        return [
            (secret, name)
            for name, data in self.files.items()
            for secret in secrets
            if secret.encode() in name.encode() + data
        ]
