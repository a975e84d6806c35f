//! Hadoop's configuration files: those that Heddle writes for clients, and the queue files that it imports.

pub mod hadoop_xml;
pub mod queues;
pub mod site;
