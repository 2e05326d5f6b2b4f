import jakarta.jms.CompletionListener;
import jakarta.jms.ConnectionFactory;
import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.JMSProducer;
import jakarta.jms.Message;
import jakarta.jms.Queue;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Semaphore;
import org.apache.qpid.jms.JmsConnectionFactory;

/**
 * The client of amqp.py. It sends persistent messages on one connection and receives them on another, and prints the rate
 * when pipelined, and the median and 99th percentile in milliseconds when one at a time. The arguments are a URL and a count.
 */
public final class AmqpClient {
    private static final int SIZE = 256;

    /** The most messages that the sender has unconfirmed. */
    private static final int WINDOW = 1000;

    private final JMSProducer producer;
    private final JMSConsumer consumer;
    private final Queue queue;

    private AmqpClient(JMSContext sending, JMSContext receiving) {
        queue = sending.createQueue("bench");
        producer = sending.createProducer();
        consumer = receiving.createConsumer(queue);
    }

    public static void main(String[] arguments) {
        ConnectionFactory factory = new JmsConnectionFactory(arguments[0]);
        int count = Integer.parseInt(arguments[1]);
        try (JMSContext sending = factory.createContext(); JMSContext receiving = factory.createContext()) {
            AmqpClient client = new AmqpClient(sending, receiving);
            // The first round warms up both Java programs.
            client.rate(count);
            double rate = client.rate(count);
            client.latencies(count / 40);
            double[] latencies = client.latencies(count / 40);
            System.out.println(rate + " " + latencies[latencies.length / 2] + " " + latencies[latencies.length * 99 / 100]);
        }
    }

    private void send(int number) {
        producer.send(queue, ByteBuffer.allocate(SIZE).putInt(number).array());
    }

    private void receive(int number) {
        if (ByteBuffer.wrap(consumer.receiveBody(byte[].class)).getInt() != number) {
            throw new IllegalStateException("a message was lost, repeated or overtaken");
        }
    }

    private double rate(int count) {
        Semaphore window = new Semaphore(WINDOW);
        producer.setAsync(new CompletionListener() {
            @Override
            public void onCompletion(Message message) {
                window.release();
            }

            @Override
            public void onException(Message message, Exception error) {
                error.printStackTrace();
                System.exit(1);
            }
        });
        long start = System.nanoTime();
        CompletableFuture<Void> receiving = CompletableFuture.runAsync(() -> {
            for (int number = 0; number < count; number++) {
                receive(number);
            }
        });
        for (int number = 0; number < count; number++) {
            window.acquireUninterruptibly();
            send(number);
        }
        window.acquireUninterruptibly(WINDOW);
        receiving.join();
        return count * 1e9 / (System.nanoTime() - start);
    }

    /** The times from the start of a send until it is both confirmed and received, in ascending order. */
    private double[] latencies(int count) {
        producer.setAsync(null);
        double[] latencies = new double[count];
        for (int number = 0; number < count; number++) {
            long start = System.nanoTime();
            send(number);
            receive(number);
            latencies[number] = (System.nanoTime() - start) / 1e6;
        }
        Arrays.sort(latencies);
        return latencies;
    }
}
