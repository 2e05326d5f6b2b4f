//! A store that is deleted, a sync that fails and a disk that hangs.
