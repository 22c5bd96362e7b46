"""Every private name of torch's that fusednorm uses, by subject. `names.py` says what happens when one is gone."""

from fusednorm.compat.autograd import *
from fusednorm.compat.distributed import *
from fusednorm.compat.dynamo import *
from fusednorm.compat.inductor import *
from fusednorm.compat.modes import *
from fusednorm.compat.modules import *
from fusednorm.compat.names import *
from fusednorm.compat.profiling import *
from fusednorm.compat.tensors import *
from fusednorm.compat.tracing import *
