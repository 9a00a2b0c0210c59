"""Gramine 1.9: manifests, a check of one's own, and the limits that a process keeps to inside."""

from covey.deploy.enclave.checking import check
from covey.deploy.enclave.limits import keep_limits
from covey.deploy.enclave.manifest import write

__all__ = ["check", "keep_limits", "write"]
