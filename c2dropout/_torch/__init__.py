"""Every private name of torch that this package uses, by subject.

Each is looked up when it is first needed, in a function marked with `private`. So if a later torch drops one, only the
feature that needed it is lost, and that says so. The few that nets and eager dropout use are needed at import, and
each of those has a stand-in.
"""

from c2dropout._torch.autograd import *  # noqa: F403
from c2dropout._torch.compiler import *  # noqa: F403
from c2dropout._torch.dynamo import *  # noqa: F403
from c2dropout._torch.inductor import *  # noqa: F403
from c2dropout._torch.modules import *  # noqa: F403
from c2dropout._torch.operators import *  # noqa: F403
from c2dropout._torch.tracing import *  # noqa: F403
from c2dropout._torch.watchers import *  # noqa: F403
