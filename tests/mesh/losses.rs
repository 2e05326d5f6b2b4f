//! What both ends are told when a site has lost messages that it had confirmed.
