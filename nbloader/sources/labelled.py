"""Names that have moved to files.py and index.py."""

from nbloader.sources.files import composed as composed
from nbloader.sources.index import BACKGROUND as BACKGROUND
from nbloader.sources.index import Labelled as Labelled
from nbloader.sources.index import are_positions as are_positions
from nbloader.sources.index import with_classes as with_classes
