from . import enclave as enclave
from . import pki as pki
from .aggregator.serving import serve as serve
from .rehearsal import rehearse as rehearse
from .site.joining import join as join
from .site.joining import leave as leave
from .site.joining import status as status
from .site.policy import Policy as Policy
