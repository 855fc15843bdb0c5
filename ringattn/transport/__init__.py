"""Everything that crosses between ranks. The only user of torch.distributed."""

from ringattn.transport.control import Control, Lifeline
from ringattn.transport.groups import Membership, launched_membership, local_membership
from ringattn.transport.tensors import Transport

__all__ = ["Control", "Lifeline", "Membership", "Transport", "launched_membership", "local_membership"]
