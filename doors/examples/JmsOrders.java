import jakarta.jms.ConnectionFactory;
import jakarta.jms.JMSContext;
import jakarta.jms.Queue;
import javax.naming.InitialContext;
import javax.naming.NamingException;

/** Sends its argument as an order, or with no argument prints one order. jndi.properties names the broker and the queue. */
public final class JmsOrders {
    private JmsOrders() {}

    public static void main(String[] arguments) throws NamingException {
        InitialContext names = new InitialContext();
        ConnectionFactory factory = (ConnectionFactory) names.lookup("factory");
        Queue orders = (Queue) names.lookup("orders");
        try (JMSContext context = factory.createContext(JMSContext.SESSION_TRANSACTED)) {
            if (arguments.length > 0) {
                context.createProducer().setProperty("crates", 12).send(orders, arguments[0]);
            } else {
                System.out.println(context.createConsumer(orders, "crates > 10").receiveBody(String.class));
            }
            context.commit();
        }
    }
}
