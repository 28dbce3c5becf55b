"""The host side: starts processes, applies faults and relays events. Standard library only."""
