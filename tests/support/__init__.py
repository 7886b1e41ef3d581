"""What tests share: small networks, data sets, stand-ins and watchers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
