import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** Fails unless a sum through a shuffle comes out right. */
public class Sum {
    public static void main(String[] arguments) throws Exception {
        StreamExecutionEnvironment flink = StreamExecutionEnvironment.getExecutionEnvironment();
        long sum = flink.fromSequence(1, 100).keyBy(number -> 0).reduce(Long::sum).executeAndCollect(100).get(99);
        if (sum != 5050) {
            throw new IllegalStateException("the sum is " + sum);
        }
    }
}
