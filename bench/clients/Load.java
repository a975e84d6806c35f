import java.io.*;
import java.security.PrivilegedExceptionAction;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.hadoop.yarn.api.ApplicationMasterProtocol;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.server.api.*;
import org.apache.hadoop.yarn.server.api.protocolrecords.*;
import org.apache.hadoop.yarn.server.api.records.*;

/**
 * The load of `heddle-bench load`, on YARN. The arguments are nodes, AMs, containers per AM and the heartbeat in
 * milliseconds. Each line of stdin is answered with the number of cycles so far.
 */
public class Load {
  static final AtomicLong CYCLES = new AtomicLong();
  static final Map<NodeId, Node> NODES = new HashMap<>();

  static class Node {
    final Queue<ContainerId> launched = new ConcurrentLinkedQueue<>();
    final NodeId id;
    final ResourceTracker tracker;
    final RegisterNodeManagerResponse keys;
    int responseId;

    Node(ResourceTracker tracker, int number) throws Exception {
      this.tracker = tracker;
      id = NodeId.newInstance("127.0.0.1", 10_000 + number);
      keys = tracker.registerNodeManager(RegisterNodeManagerRequest.newInstance(id, 0, Resource.newInstance(16 * 1024, 16), "3.5.0", List.of(), List.of()));
    }

    Void sendHeartbeat() throws Exception {
      List<ContainerStatus> ended = new ArrayList<>();
      for (ContainerId next; (next = launched.poll()) != null; ) ended.add(ContainerStatus.newInstance(next, ContainerState.COMPLETE, "", 0));
      NodeStatus status = NodeStatus.newInstance(id, responseId, ended, List.of(), NodeHealthStatus.newInstance(true, "", 0), null, null, null);
      responseId = tracker.nodeHeartbeat(NodeHeartbeatRequest.newInstance(status, keys.getContainerTokenMasterKey(), keys.getNMTokenMasterKey(), null)).getResponseId();
      return null;
    }
  }

  static class Am {
    final ApplicationMasterProtocol manager;
    int pendingCount;
    int responseId;

    Am(YarnClient yarn, int containers) throws Exception {
      pendingCount = containers;
      manager = Launch.submitUnmanaged(yarn).doAs((PrivilegedExceptionAction<ApplicationMasterProtocol>) () -> ClientRMProxy.createRMProxy(Launch.CONF, ApplicationMasterProtocol.class));
      manager.registerApplicationMaster(RegisterApplicationMasterRequest.newInstance("localhost", -1, ""));
    }

    Void sendHeartbeat() throws Exception {
      ResourceRequest ask = ResourceRequest.newInstance(Priority.newInstance(0), "*", Launch.SLOT, Math.max(pendingCount, 0));
      AllocateResponse response = manager.allocate(AllocateRequest.newInstance(responseId, 0, List.of(ask), List.of(), null));
      responseId = response.getResponseId();
      for (Container container : response.getAllocatedContainers()) NODES.get(container.getNodeId()).launched.add(container.getId());
      for (ContainerStatus status : response.getCompletedContainersStatuses()) CYCLES.addAndGet(status.getExitStatus() == 0 ? 1 : 0);
      pendingCount += response.getCompletedContainersStatuses().size() - response.getAllocatedContainers().size();
      return null;
    }
  }

  static void scheduleTask(ScheduledExecutorService threads, int millis, Callable<Void> task) {
    Runnable runOrExit = () -> {
      try {
        task.call();
      } catch (Exception failure) {
        failure.printStackTrace();
        System.exit(1);
      }
    };
    threads.scheduleWithFixedDelay(runOrExit, ThreadLocalRandom.current().nextInt(millis), millis, TimeUnit.MILLISECONDS);
  }

  public static void main(String[] arguments) throws Exception {
    int[] parameters = Arrays.stream(arguments).mapToInt(Integer::parseInt).toArray();
    Launch.CONF.setInt("yarn.client.application-client-protocol.poll-interval-ms", Launch.POLL_MILLIS);
    ResourceTracker tracker = ServerRMProxy.createRMProxy(Launch.CONF, ResourceTracker.class);
    for (int number = 0; number < parameters[0]; number++) {
      Node node = new Node(tracker, number);
      NODES.put(node.id, node);
    }
    ScheduledExecutorService nodeThreads = Executors.newScheduledThreadPool(8), amThreads = Executors.newScheduledThreadPool(4);
    NODES.values().forEach(node -> scheduleTask(nodeThreads, parameters[3], node::sendHeartbeat));
    YarnClient yarn = YarnClient.createYarnClient();
    yarn.init(Launch.CONF);
    yarn.start();
    List<Am> ams = new ArrayList<>();
    while (ams.size() < parameters[1]) ams.add(new Am(yarn, parameters[2]));
    ams.forEach(am -> scheduleTask(amThreads, parameters[3] / 4, am::sendHeartbeat));
    BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
    do System.out.println(CYCLES.get());
    while (requests.readLine() != null);
    System.exit(0);
  }
}
