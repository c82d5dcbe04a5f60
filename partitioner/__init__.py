"""Pure planning: a graph, support and costs give a plan. Nothing here touches a device or a clock."""
