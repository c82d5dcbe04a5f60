"""The engines that run subgraphs, behind one interface."""
