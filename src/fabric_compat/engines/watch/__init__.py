"""Starting the ranks of one machine and watching over them, so that a failure ends them all and is named last."""
