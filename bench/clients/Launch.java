import java.io.*;
import java.security.PrivilegedExceptionAction;
import java.time.Instant;
import java.util.*;
import java.util.concurrent.*;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.util.VersionInfo;
import org.apache.hadoop.yarn.api.protocolrecords.AllocateResponse;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.api.*;
import org.apache.hadoop.yarn.client.api.AMRMClient.ContainerRequest;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.util.ConverterUtils;

/** Runs the benchmark's commands through Hadoop's client, on YARN or on Heddle. Each line of stdin gets one of stdout. */
public class Launch {
  static final YarnConfiguration CONF = new YarnConfiguration();
  static final Resource SLOT = Resource.newInstance(1024, 1);
  static final int POLL_MILLIS = 2;

  static long getEpochNanos() {
    Instant now = Instant.now();
    return now.getEpochSecond() * 1_000_000_000L + now.getNano();
  }

  static ContainerLaunchContext buildLaunchContext(String command) {
    return ContainerLaunchContext.newInstance(Map.of(), Map.of(), List.of(command), null, null, null);
  }

  /** Submits an unmanaged app, and returns a user that has its AM's token. */
  static UserGroupInformation submitUnmanaged(YarnClient yarn) throws Exception {
    ApplicationSubmissionContext submission = yarn.createApplication().getApplicationSubmissionContext();
    submission.setUnmanagedAM(true);
    submission.setAMContainerSpec(buildLaunchContext(""));
    ApplicationId app = yarn.submitApplication(submission);
    Token token;
    while ((token = yarn.getApplicationReport(app).getAMRMToken()) == null) Thread.sleep(POLL_MILLIS);
    UserGroupInformation am = UserGroupInformation.createRemoteUser(app.toString());
    am.addToken(ConverterUtils.convertFromYarn(token, new Text()));
    return am;
  }

  static Void runAm(int count, String command, ExecutorService launchers) throws Exception {
    NMTokenCache tokens = new NMTokenCache();
    try (AMRMClient<ContainerRequest> manager = AMRMClient.createAMRMClient(); NMClient nodes = NMClient.createNMClient()) {
      manager.setNMTokenCache(tokens);
      manager.init(CONF);
      manager.start();
      nodes.setNMTokenCache(tokens);
      nodes.cleanupRunningContainersOnStop(false);
      nodes.init(CONF);
      nodes.start();
      manager.registerApplicationMaster("localhost", -1, "");
      Deque<ContainerRequest> open = new ArrayDeque<>();
      for (int i = 0; i < count; i++) open.add(new ContainerRequest(SLOT, null, null, Priority.newInstance(0)));
      open.forEach(manager::addContainerRequest);
      Set<ContainerId> launched = new HashSet<>();
      while (!open.isEmpty() || !launched.isEmpty()) {
        AllocateResponse response = manager.allocate(0);
        for (Container container : response.getAllocatedContainers()) {
          if (open.isEmpty()) {
            manager.releaseAssignedContainer(container.getId());
            continue;
          }
          manager.removeContainerRequest(open.pop());
          launched.add(container.getId());
          launchers.submit(() -> nodes.startContainer(container, buildLaunchContext(command)));
        }
        for (ContainerStatus status : response.getCompletedContainersStatuses()) {
          if (launched.remove(status.getContainerId()) && status.getExitStatus() != 0) throw new IllegalStateException(status.toString());
        }
        Thread.sleep(POLL_MILLIS);
      }
      manager.unregisterApplicationMaster(FinalApplicationStatus.SUCCEEDED, "", "");
    }
    return null;
  }

  static void runManaged(YarnClient yarn, String command) throws Exception {
    ApplicationSubmissionContext submission = yarn.createApplication().getApplicationSubmissionContext();
    submission.setResource(SLOT);
    submission.setAMContainerSpec(buildLaunchContext("$JAVA_HOME/bin/java -cp '" + System.getProperty("java.class.path") + "' Launch " + command));
    ApplicationId app = yarn.submitApplication(submission);
    while (yarn.getApplicationReport(app).getFinalApplicationStatus() == FinalApplicationStatus.UNDEFINED) Thread.sleep(100);
  }

  /** With arguments it is a managed AM, and they are its executor's command. */
  public static void main(String[] arguments) throws Exception {
    CONF.setInt(YarnConfiguration.YARN_CLIENT_APPLICATION_CLIENT_PROTOCOL_POLL_INTERVAL_MS, POLL_MILLIS);
    CONF.setInt(YarnConfiguration.NM_CLIENT_MAX_NM_PROXIES, 16);
    ExecutorService launchers = Executors.newFixedThreadPool(8);
    if (arguments.length > 0) {
      runAm(1, String.join(" ", arguments), launchers);
      System.exit(0);
    }
    YarnClient yarn = YarnClient.createYarnClient();
    yarn.init(CONF);
    yarn.start();
    System.out.println(VersionInfo.getVersion());
    BufferedReader commands = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = commands.readLine()) != null; ) {
      String[] words = line.split(" ");
      boolean isMany = words[0].equals("many");
      String command = isMany ? "/bin/true" : words[2] + " " + words[3];
      long startNanos = getEpochNanos();
      if (words[0].equals("managed")) {
        runManaged(yarn, command);
      } else {
        submitUnmanaged(yarn).doAs((PrivilegedExceptionAction<Void>) () -> runAm(Integer.parseInt(words[1]), command, launchers));
      }
      System.out.println(isMany ? getEpochNanos() - startNanos : startNanos);
    }
    System.exit(0);
  }
}
