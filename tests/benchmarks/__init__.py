from tests.support import debian

debian.use_tuned()
