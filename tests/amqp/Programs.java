import jakarta.jms.*;
import org.apache.qpid.jms.JmsConnectionFactory;

/** Small JMS programs that amqp_peers.rs runs beside waypost's own commands. The arguments are a URL, a name and a queue. */
public class Programs {
    public static void main(String[] arguments) throws Exception {
        ConnectionFactory factory = new JmsConnectionFactory(arguments[0]);
        if (arguments[1].equals("move")) {
            move(factory, arguments[2], arguments[3]);
        }
        try (JMSContext context = factory.createContext(arguments[1].equals("serve-transacted") ? Session.SESSION_TRANSACTED : Session.AUTO_ACKNOWLEDGE)) {
            Queue queue = context.createQueue(arguments[2]);
            switch (arguments[1]) {
                case "send" -> {
                    context.createProducer().setProperty("count", 3).setPriority(9).send(queue, "Grüße");
                    context.createProducer().setPriority(9).send(queue, new byte[] {'r', 'a', 'w'});
                }
                case "receive" -> {
                    JMSConsumer consumer = context.createConsumer(queue, arguments[3]);
                    Message message = consumer.receive();
                    System.out.println(describe(message) + " " + message.getJMSPriority() + " " + message.getStringProperty("unit"));
                }
                case "call" -> call(context, queue);
                case "flood" -> flood(context, queue);
                case "crash" -> crash(context, queue);
                default -> serve(context, queue, arguments[1].equals("serve-listening"));
            }
        }
    }

    private static String describe(Message message) throws JMSException {
        return message instanceof TextMessage text ? "text " + text.getText() : "bytes " + message.getBody(byte[].class).length;
    }

    private static void call(JMSContext context, Queue service) throws JMSException {
        Queue replies = context.createTemporaryQueue();
        for (String text : new String[] {"fail", "hello"}) {
            Message request = context.createTextMessage(text);
            context.createProducer().setJMSReplyTo(replies).send(service, request);
            if (text.equals("hello")) {
                Message reply = context.createConsumer(replies).receive();
                System.out.println(describe(reply) + " " + request.getJMSMessageID().equals(reply.getJMSCorrelationID()));
            }
        }
    }

    /** Answers requests in capitals, until it is killed. It accepts the request "ignore", and gives no answer. */
    private static void serve(JMSContext context, Queue queue, boolean isListening) throws InterruptedException {
        MessageListener answer = request -> {
            try {
                String text = request.getBody(String.class);
                if (!text.equals("ignore")) {
                    context.createProducer().setJMSCorrelationID(request.getJMSMessageID()).send(request.getJMSReplyTo(), text.toUpperCase());
                }
            } catch (JMSException error) {
                throw new java.lang.IllegalStateException(error);
            }
        };
        JMSConsumer consumer = context.createConsumer(queue);
        if (isListening) {
            consumer.setMessageListener(answer);
            Thread.currentThread().join();
        }
        while (true) {
            answer.onMessage(consumer.receive());
            if (context.getTransacted()) {
                context.commit();
            }
        }
    }

    /** Sends far more than a full queue takes, and consumes on the same connection. Its listener throws at the first message. */
    private static void flood(JMSContext context, Queue queue) throws InterruptedException {
        java.util.concurrent.Semaphore received = new java.util.concurrent.Semaphore(0);
        JMSContext receiving = context.createContext(Session.AUTO_ACKNOWLEDGE);
        receiving.createConsumer(queue).setMessageListener(message -> {
            try {
                if (message.getIntProperty("number") == 0 && !message.getJMSRedelivered()) {
                    throw new java.lang.IllegalStateException("the first attempt fails");
                }
                received.release();
            } catch (JMSException error) {
                throw new java.lang.IllegalStateException(error);
            }
        });
        for (int number = 0; number < 1200; number++) {
            context.createProducer().setDeliveryMode(DeliveryMode.NON_PERSISTENT).setProperty("number", number).send(queue, new byte[100_000]);
        }
        received.acquire(1200);
        receiving.close();
    }

    /** Takes messages, and dies at the one that says "poison". */
    private static void crash(JMSContext context, Queue queue) throws InterruptedException {
        context.createConsumer(queue).setMessageListener(message -> {
            try {
                if (message.getBody(String.class).equals("poison")) {
                    Runtime.getRuntime().halt(3);
                }
            } catch (JMSException error) {
                throw new java.lang.IllegalStateException(error);
            }
        });
        Thread.currentThread().join();
    }

    /** Moves messages in transactions of up to five, and connects again after any failure. */
    private static void move(ConnectionFactory factory, String from, String to) throws InterruptedException {
        while (true) {
            try (JMSContext context = factory.createContext(Session.SESSION_TRANSACTED)) {
                JMSConsumer consumer = context.createConsumer(context.createQueue(from));
                while (true) {
                    Message message = consumer.receive();
                    for (int count = 1; message != null; message = count++ < 5 ? consumer.receiveNoWait() : null) {
                        context.createProducer().send(context.createQueue(to), message);
                    }
                    context.commit();
                }
            } catch (JMSRuntimeException error) {
                Thread.sleep(20);
            }
        }
    }
}
