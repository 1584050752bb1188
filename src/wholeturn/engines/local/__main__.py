"""The engine's child process. Its one argument is the descriptor of a socket to its parent."""

import socket
import sys

from wholeturn.engines.local.worker import EngineCore

EngineCore(socket.socket(fileno=int(sys.argv[1]))).serve()
