"""Our step beside TRL's and beside the floor, all counted on the traced H100. docs/performance.md has the method."""
