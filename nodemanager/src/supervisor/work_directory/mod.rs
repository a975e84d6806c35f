//! A container's directories, from their creation to the collection of its files.

pub mod collection;
pub mod container_directory;
pub mod generated_files;
pub mod population;
