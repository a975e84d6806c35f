import java.nio.file.*;
import java.time.*;
import java.time.format.DateTimeFormatter;
import java.util.*;
import java.util.concurrent.Callable;
import java.util.function.Predicate;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.*;
import org.apache.hadoop.yarn.api.*;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.client.api.*;
import org.apache.hadoop.yarn.client.api.AMRMClient.ContainerRequest;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.util.ConverterUtils;

/** The calls that neither Spark nor Flink makes, through Hadoop's own client. It needs nodes at 127.0.0.2 and .3. */
public class Protocol {
  static final YarnConfiguration CONF = new YarnConfiguration();
  static final YarnClient YARN = YarnClient.createYarnClient();
  static final Resource SMALL = Resource.newInstance(64, 1);
  static final Priority PRIORITY = Priority.newInstance(3);

  static void check(boolean condition, Object detail) {
    if (!condition) throw new AssertionError(detail);
  }

  static void waitUntil(String description, Callable<Boolean> condition) throws Exception {
    for (Instant deadline = Instant.now().plusSeconds(60); !condition.call(); Thread.sleep(20)) {
      check(Instant.now().isBefore(deadline), "timed out waiting for " + description);
    }
  }

  static void assertRejected(String expectedMessage, Callable<?> call) {
    try {
      call.call();
    } catch (Exception error) {
      check(error.toString().contains(expectedMessage), error);
      return;
    }
    check(false, "not rejected: " + expectedMessage);
  }

  static void runShell(String script) throws Exception {
    check(new ProcessBuilder("sh", "-ec", script).inheritIO().start().waitFor() == 0, script);
  }

  static ContainerLaunchContext buildLaunchContext(String command) {
    return ContainerLaunchContext.newInstance(Map.of(), Map.of(), List.of(command), null, null, null);
  }

  static ApplicationSubmissionContext createSubmission() throws Exception {
    ApplicationSubmissionContext submission = YARN.createApplication().getApplicationSubmissionContext();
    submission.setResource(SMALL);
    submission.setAMContainerSpec(buildLaunchContext("sleep 600"));
    return submission;
  }

  static <T> T callWithToken(Token token, String service, Callable<T> work) throws Exception {
    UserGroupInformation holder = UserGroupInformation.createRemoteUser("holder");
    holder.addToken(ConverterUtils.convertFromYarn(token, new Text(service)));
    return holder.doAs((java.security.PrivilegedExceptionAction<T>) work::call);
  }

  /** The current attempt of an unmanaged app. */
  static class Am {
    final AMRMClient<ContainerRequest> manager = AMRMClient.createAMRMClient();
    final NMClient nodes = NMClient.createNMClient();
    final RegisterApplicationMasterResponse registered;

    Am(ApplicationId app) throws Exception {
      NMTokenCache tokens = new NMTokenCache();
      manager.setNMTokenCache(tokens);
      nodes.setNMTokenCache(tokens);
      registered = callWithToken(YARN.getApplicationReport(app).getAMRMToken(), "", () -> {
        manager.init(CONF);
        manager.start();
        return manager.registerApplicationMaster("localhost", -1, "");
      });
      nodes.init(CONF);
      nodes.start();
    }

    AllocateResponse waitForResponse(String description, Predicate<AllocateResponse> predicate) throws Exception {
      AllocateResponse[] last = {null};
      waitUntil(description, () -> predicate.test(last[0] = manager.allocate(0)));
      return last[0];
    }

    Container startContainer(String host, String command) throws Exception {
      ContainerRequest request = new ContainerRequest(SMALL, host == null ? null : new String[] {host}, null, PRIORITY, host == null);
      manager.addContainerRequest(request);
      List<Container> granted = waitForResponse("a grant", reply -> !reply.getAllocatedContainers().isEmpty()).getAllocatedContainers();
      manager.removeContainerRequest(request);
      check(granted.size() == 1 && granted.get(0).getPriority().equals(PRIORITY), granted);
      nodes.startContainer(granted.get(0), buildLaunchContext(command));
      return granted.get(0);
    }

    ContainerStatus waitForExit() throws Exception {
      return waitForResponse("an end", reply -> !reply.getCompletedContainersStatuses().isEmpty()).getCompletedContainersStatuses().get(0);
    }
  }

  static Path resolvePath(String name) {
    return Path.of(name).toAbsolutePath();
  }

  static void testAmProtocol() throws Exception {
    ApplicationSubmissionContext submission = createSubmission();
    submission.setUnmanagedAM(true);
    submission.setKeepContainersAcrossApplicationAttempts(true);
    ApplicationId app = YARN.submitApplication(submission);
    Am am = new Am(app);
    check(am.manager.allocate(0).getAvailableResources().getVirtualCores() == 4, "headroom");

    am.startContainer("127.0.0.3", "echo kept > $LOCAL_DIRS/note; echo $LOCAL_DIRS > " + resolvePath("local-dirs"));
    check(am.waitForExit().getExitStatus() == 0, "the writer");
    am.startContainer("127.0.0.3", "grep kept $LOCAL_DIRS/note");
    check(am.waitForExit().getExitStatus() == 0, "LOCAL_DIRS outlasts a container");

    am.manager.updateBlacklist(List.of("127.0.0.2"), null);
    String trapping = "trap 'touch " + resolvePath("dumped") + "' QUIT; touch " + resolvePath("trapping") + "; while :; do sleep 0.05; done";
    Container signalled = am.startContainer(null, trapping);
    Container kept = am.startContainer(null, "sleep 600");
    check(signalled.getNodeId().getHost().equals("127.0.0.3") && kept.getNodeId().equals(signalled.getNodeId()), "blacklist");
    waitUntil("the trap", () -> Files.exists(resolvePath("trapping")));
    am.manager.allocate(0);
    YARN.signalToContainer(signalled.getId(), SignalContainerCommand.OUTPUT_THREAD_DUMP);
    waitUntil("the dump", () -> Files.exists(resolvePath("dumped")));
    YARN.signalToContainer(signalled.getId(), SignalContainerCommand.FORCEFUL_SHUTDOWN);
    check(am.waitForExit().getDiagnostics().contains("sent it SIGKILL"), "the signal's reason");

    runShell("heddle drain b --deadline 1h");
    AllocateResponse warned = am.waitForResponse("the drain", reply -> !reply.getUpdatedNodes().isEmpty());
    check(warned.getUpdatedNodes().get(0).getNodeState() == NodeState.DECOMMISSIONING, warned);
    check(warned.getPreemptionMessage().getStrictContract().getContainers().iterator().next().getId().equals(kept.getId()), warned);
    check(am.manager.allocate(0).getUpdatedNodes().isEmpty(), "an update comes once");
    runShell("heddle undrain b");
    check(am.manager.allocate(0).getUpdatedNodes().get(0).getNodeUpdateType() == NodeUpdateType.NODE_USABLE, "its return");

    runShell("curl -sSf -o /dev/null -X POST -H \"Authorization: Bearer $TOKEN\" $URL/api/v1/apps/" + app + "/attempts");
    assertRejected("ApplicationAttemptNotFoundException", () -> am.manager.allocate(0));
    Am next = new Am(app);
    List<Container> earlier = next.registered.getContainersFromPreviousAttempts();
    check(earlier.size() == 1 && earlier.get(0).getId().equals(kept.getId()), earlier);
    check(next.nodes.getContainerStatus(kept.getId(), kept.getNodeId()).getState() == ContainerState.RUNNING, "its status");
    next.nodes.stopContainer(kept.getId(), kept.getNodeId());
    check(next.waitForExit().getContainerId().equals(kept.getId()), "its stop");
    next.manager.unregisterApplicationMaster(FinalApplicationStatus.SUCCEEDED, "", "");
    Path localDirs = Path.of(Files.readString(resolvePath("local-dirs")).trim());
    waitUntil("LOCAL_DIRS to go with the app", () -> !Files.exists(localDirs));
  }

  static void testAttemptsAndTimeouts() throws Exception {
    ApplicationSubmissionContext submission = createSubmission();
    submission.setApplicationTimeouts(Map.of(ApplicationTimeoutType.LIFETIME, 3600L));
    ApplicationId app = YARN.submitApplication(submission);
    long remainingSeconds = YARN.getApplicationReport(app).getApplicationTimeouts().get(ApplicationTimeoutType.LIFETIME).getRemainingTime();
    check(remainingSeconds > 3000 && remainingSeconds <= 3600, remainingSeconds);
    YARN.failApplicationAttempt(ApplicationAttemptId.newInstance(app, 1));
    List<ApplicationAttemptReport> attempts = YARN.getApplicationAttempts(app);
    check(attempts.size() == 2 && attempts.get(0).getDiagnostics().contains("admin failed the attempt"), attempts);
    check(YARN.getQueueInfo("default").getApplications().get(0).getApplicationId().equals(app), "the queue's apps");

    String newDeadline = ZonedDateTime.now().plusSeconds(3).format(DateTimeFormatter.ofPattern("yyyy-MM-dd'T'HH:mm:ss.SSSZ"));
    YARN.updateApplicationTimeouts(UpdateApplicationTimeoutsRequest.newInstance(app, Map.of(ApplicationTimeoutType.LIFETIME, newDeadline)));
    waitUntil("the deadline", () -> YARN.getApplicationReport(app).getYarnApplicationState() == YarnApplicationState.KILLED);
    check(YARN.getApplicationReport(app).getDiagnostics().contains("lifetime"), "its diagnostics");
  }

  static void testDelegationTokens() throws Exception {
    ApplicationClientProtocol own = ClientRMProxy.createRMProxy(CONF, ApplicationClientProtocol.class);
    Token token = YARN.getRMDelegationToken(new Text("admin"));
    String service = ClientRMProxy.getRMDelegationTokenService(CONF).toString();
    ApplicationClientProtocol delegate = callWithToken(token, service, () -> ClientRMProxy.createRMProxy(CONF, ApplicationClientProtocol.class));
    check(delegate.getClusterMetrics(GetClusterMetricsRequest.newInstance()).getClusterMetrics().getNumNodeManagers() == 2, "metrics");
    assertRejected("cannot make other tokens", () -> delegate.getDelegationToken(GetDelegationTokenRequest.newInstance("x")));
    check(own.renewDelegationToken(RenewDelegationTokenRequest.newInstance(token)).getNextExpirationTime() > System.currentTimeMillis(), "renewal");
    own.cancelDelegationToken(CancelDelegationTokenRequest.newInstance(token));
    assertRejected("revoked", () -> delegate.getClusterMetrics(GetClusterMetricsRequest.newInstance()));
  }

  public static void main(String[] arguments) throws Exception {
    YARN.init(CONF);
    YARN.start();
    testAmProtocol();
    testAttemptsAndTimeouts();
    testDelegationTokens();
    check(YARN.getQueueAclsInfo().get(0).getUserAcls().contains(QueueACL.SUBMIT_APPLICATIONS), "rights");
    check(YARN.getLabelsToNodes().get("ssd").size() == 1 && YARN.getNodeToLabels().size() == 2, "labels");
    List<String> types = YARN.getResourceTypeInfo().stream().map(ResourceTypeInfo::getName).toList();
    check(types.equals(List.of("memory-mb", "vcores", "yarn.io/fpga", "yarn.io/gpu")), types);
    assertRejected("does not support getNewReservation", YARN::createReservation);
    System.out.println("all checks passed");
    System.exit(0);
  }
}
