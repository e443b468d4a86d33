//! Options from text to values.
