import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.JMSException;
import jakarta.jms.JMSRuntimeException;
import jakarta.jms.Message;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.List;
import org.apache.qpid.jms.JmsConnectionFactory;

/**
 * The JMS program of the soak: {@code SoakJms send|receive QUEUE URL...}. After a failure it connects again, to the next URL.
 *
 * <p>A sender sends each line of stdin once, and prints "accepted" or "unknown" for it. A receiver prints each message's
 * delivery count and text, and then acknowledges it.
 */
public final class SoakJms {
    private static final String OPTIONS = "?amqp.idleTimeout=10000&jms.connectTimeout=3000&jms.closeTimeout=500";
    private static final long RETRY_MILLIS = 200;

    private SoakJms() {}

    public static void main(String[] arguments) throws IOException, InterruptedException {
        List<String> urls = List.of(arguments).subList(2, arguments.length);
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (int tries = 0; ; tries++) {
            JmsConnectionFactory factory = new JmsConnectionFactory(urls.get(tries % urls.size()) + OPTIONS);
            try (JMSContext context = factory.createContext(JMSContext.CLIENT_ACKNOWLEDGE)) {
                context.start();
                if (arguments[0].equals("send")) {
                    send(context, arguments[1], lines);
                    return;
                }
                receive(context, arguments[1]);
            } catch (JMSException | JMSRuntimeException failure) {
                Thread.sleep(RETRY_MILLIS);
            }
        }
    }

    private static void send(JMSContext context, String queue, BufferedReader lines) throws IOException {
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            String result = "unknown";
            try {
                context.createProducer().send(context.createQueue(queue), line);
                result = "accepted";
            } finally {
                System.out.println(result);
            }
        }
    }

    private static void receive(JMSContext context, String queue) throws JMSException {
        JMSConsumer consumer = context.createConsumer(context.createQueue(queue));
        for (Message message = consumer.receive(); message != null; message = consumer.receive()) {
            System.out.println(message.getIntProperty("JMSXDeliveryCount") + " " + message.getBody(String.class));
            message.acknowledge();
        }
    }
}
