"""Every private API of torch that outsize uses. Check this package first when torch has a new release."""

from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from outsize.runtime.private.allocators import *
from outsize.runtime.private.autograd import *
from outsize.runtime.private.distributed import *
from outsize.runtime.private.kernels import *
from outsize.runtime.private.modes import *
from outsize.runtime.private.operators import *
from outsize.runtime.private.optimizers import *
from outsize.runtime.private.storages import *
from outsize.runtime.private.tensors import *
from outsize.runtime.private.tracing import *

pytree = _pytree
