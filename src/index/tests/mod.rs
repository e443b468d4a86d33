mod model;
mod tree;
