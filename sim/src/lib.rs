//! The waypost simulator: the real agent core under a virtual clock, network and disk.
