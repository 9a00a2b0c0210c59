from .build import ExperimentFile as ExperimentFile
from .build import load as load
from .build import load_recorded as load_recorded
