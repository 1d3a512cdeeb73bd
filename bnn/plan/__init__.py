"""From a network and its placements to a flat list of launches. Nothing here touches a device."""
