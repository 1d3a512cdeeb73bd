"""From a network and its placements to a flat list of steps. Nothing here touches a device."""
