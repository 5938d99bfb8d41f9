"""`python -m rollout_client`."""

import sys

from rollout_client.cli.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
