//! The logic of the commands that look and change nothing. May use any folder but `cli`.

pub mod explain;
