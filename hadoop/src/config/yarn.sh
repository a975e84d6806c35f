#!/bin/sh
# Stands in for Hadoop's `yarn` command. `heddle hadoop-env` wrote it.
classes="$HADOOP_CONF_DIR:${HADOOP_CLASSPATH:?found no Hadoop jars; install pyspark or set HADOOP_HOME, and run heddle hadoop-env again}"
hadoop() { exec "${JAVA_HOME:+$JAVA_HOME/bin/}java" -cp "$classes" "$@"; }
case $1 in
  application | app | applicationattempt | container) hadoop org.apache.hadoop.yarn.client.cli.ApplicationCLI "$@" ;;
  node) shift && hadoop org.apache.hadoop.yarn.client.cli.NodeCLI "$@" ;;
  queue) shift && hadoop org.apache.hadoop.yarn.client.cli.QueueCLI "$@" ;;
  classpath) echo "$classes" && exit ;;
  logs)
    case $#:$2:$4 in
      3:-applicationId: | 3:-containerId:) exec heddle logs "$3" 2>&1 ;;
      4:-*Id:-show_container_log_info) exec heddle logs "$3" --list ;;
      5:-*Id:-log_files | 5:-*Id:-logFiles) exec heddle logs "$3" --file "$5" ;;
    esac
    ;;
esac
echo 'usage: yarn application|applicationattempt|container|node|queue|classpath ..., or yarn logs -applicationId ID [-show_container_log_info | -log_files NAME]' >&2
exit 2
