import static jakarta.jms.Session.AUTO_ACKNOWLEDGE;
import static jakarta.jms.Session.CLIENT_ACKNOWLEDGE;
import static jakarta.jms.Session.DUPS_OK_ACKNOWLEDGE;
import static jakarta.jms.Session.SESSION_TRANSACTED;
import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotNull;
import static org.junit.Assert.assertNull;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;
import static org.junit.Assume.assumeFalse;

import jakarta.jms.*;
import jakarta.jms.Queue;
import java.util.*;
import java.util.concurrent.*;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.apache.qpid.jms.JmsQueue;
import org.apache.qpid.jms.JmsTopic;
import org.junit.After;
import org.junit.Before;
import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.Timeout;

/**
 * Tests what JMS promises, and nothing that is particular to one broker. amqp_peers.rs runs it against one site, against
 * two sites, and against ActiveMQ Artemis.
 *
 * <p>Consumers connect to the URL in the property "consumers". Producers connect to "producers", and append "site" to the
 * names of queues.
 */
public class JmsTest {
    private static final long WAIT = 30_000;
    private static final String SITE = System.getProperty("site", "");

    /**
     * Artemis 2.40 sometimes leaves a request to drain a link unanswered, if that closely follows another. So its consumers
     * never ask it whether a message is on its way, and the tests that depend on such requests are left out.
     */
    private static final boolean IS_ARTEMIS = Boolean.getBoolean("artemis");

    @Rule public final Timeout timeout = Timeout.seconds(120);

    private final List<Connection> connections = new ArrayList<>();
    private final String name = "n" + UUID.randomUUID().toString().replace("-", "");
    private final Queue queue = new JmsQueue(name);
    private final Queue remoteQueue = new JmsQueue(name + SITE);
    private final Topic topic = new JmsTopic("t" + name);
    private Session sending;
    private Session receiving;

    private Connection connect(String side, String options, String clientId) throws JMSException {
        JmsConnectionFactory factory = new JmsConnectionFactory(System.getProperty(side) + options);
        factory.setReceiveLocalOnly(IS_ARTEMIS);
        factory.setReceiveNoWaitLocalOnly(IS_ARTEMIS);
        Connection connection = factory.createConnection();
        connections.add(connection);
        if (clientId != null) {
            connection.setClientID(clientId);
        }
        connection.start();
        return connection;
    }

    private Session consumers(int mode) throws JMSException {
        return connect("consumers", "", null).createSession(mode);
    }

    @Before
    public void open() throws JMSException {
        sending = connect("producers", "", null).createSession();
        receiving = consumers(AUTO_ACKNOWLEDGE);
    }

    @After
    public void close() throws JMSException {
        for (Connection connection : connections) {
            connection.close();
        }
    }

    private static void send(Session session, Destination to, String... texts) throws JMSException {
        try (MessageProducer producer = session.createProducer(to)) {
            for (String text : texts) {
                producer.send(session.createTextMessage(text));
            }
        }
    }

    private static Message next(MessageConsumer consumer) throws JMSException {
        Message message = consumer.receive(WAIT);
        assertNotNull("a message arrives", message);
        return message;
    }

    private static void expect(MessageConsumer consumer, String... texts) throws JMSException {
        for (String text : texts) {
            assertEquals(text, next(consumer).getBody(String.class));
        }
    }

    /** Receives a message, and describes it by its text, its redelivered flag and its count. */
    private static String attempt(MessageConsumer consumer) throws JMSException {
        Message message = next(consumer);
        return message.getBody(String.class) + (message.getJMSRedelivered() ? " again " : " ")
                + message.getIntProperty("JMSXDeliveryCount");
    }

    /** Waits until the producers' broker knows of the subscriptions so far, by making one more and trying it. */
    private void awaitSubscriptions() throws JMSException {
        Topic probe = new JmsTopic("probe" + UUID.randomUUID().toString().replace("-", ""));
        try (MessageConsumer consumer = receiving.createConsumer(probe)) {
            do {
                send(sending, probe, "probe");
            } while (consumer.receive(50) == null);
        }
    }

    private Message roundTrip(Message message) throws JMSException {
        sending.createProducer(remoteQueue).send(message);
        try (MessageConsumer consumer = receiving.createConsumer(queue)) {
            return next(consumer);
        }
    }

    @Test
    public void allBodyTypesArriveIntact() throws JMSException {
        assertEquals("Grüße 北京", ((TextMessage) roundTrip(sending.createTextMessage("Grüße 北京"))).getText());
        assertNull(((TextMessage) roundTrip(sending.createTextMessage())).getText());
        assertEquals("", ((TextMessage) roundTrip(sending.createTextMessage(""))).getText());
        assertFalse(roundTrip(sending.createMessage()) instanceof BytesMessage);
        for (int size : new int[] {0, 3, 3_000_000}) {
            byte[] data = new byte[size];
            new Random(size).nextBytes(data);
            BytesMessage bytes = sending.createBytesMessage();
            bytes.writeBytes(data);
            BytesMessage back = (BytesMessage) roundTrip(bytes);
            assertArrayEquals(data, size == 0 ? new byte[(int) back.getBodyLength()] : back.getBody(byte[].class));
        }
        MapMessage map = sending.createMapMessage();
        map.setShort("short", (short) -2);
        map.setChar("char", 'é');
        MapMessage mapBack = (MapMessage) roundTrip(map);
        assertEquals(List.of((short) -2, 'é'), List.of(mapBack.getObject("short"), mapBack.getObject("char")));
        StreamMessage stream = sending.createStreamMessage();
        stream.writeFloat(1.5f);
        stream.writeString("s");
        StreamMessage streamBack = (StreamMessage) roundTrip(stream);
        assertEquals(List.of(1.5f, "s"), List.of(streamBack.readObject(), streamBack.readObject()));
        ArrayList<Object> object = new ArrayList<>(List.of(1L, new Date(5)));
        assertEquals(object, ((ObjectMessage) roundTrip(sending.createObjectMessage(object))).getObject());
    }

    @Test
    public void propertiesAndHeadersArriveIntact() throws JMSException {
        Map<String, Object> properties = Map.of("z", true, "b", (byte) -1, "s", (short) 2, "i", 3, "l", Long.MIN_VALUE,
                "f", 0.1f, "d", -0.0, "nan", Double.NaN, "digits", "42", "text", "two\nlines é");
        Message sent = sending.createTextMessage("x");
        for (var property : properties.entrySet()) {
            sent.setObjectProperty(property.getKey(), property.getValue());
        }
        sent.setJMSType("order");
        sent.setJMSCorrelationIDAsBytes(new byte[] {0, -1});
        sent.setJMSReplyTo(topic);
        sent.setStringProperty("JMSXGroupID", "account 7");
        sent.setIntProperty("JMSXGroupSeq", 2);
        Message back = roundTrip(sent);
        for (Object property : Collections.list((Enumeration<?>) sent.getPropertyNames())) {
            assertEquals(sent.getObjectProperty((String) property), back.getObjectProperty((String) property));
        }
        assertEquals(properties.size() + 3, Collections.list((Enumeration<?>) back.getPropertyNames()).size());
        assertArrayEquals(new byte[] {0, -1}, back.getJMSCorrelationIDAsBytes());
        assertEquals(
                List.of(sent.getJMSMessageID(), sent.getJMSTimestamp(), "order", topic, remoteQueue, DeliveryMode.PERSISTENT, 0L),
                List.of(back.getJMSMessageID(), back.getJMSTimestamp(), back.getJMSType(), back.getJMSReplyTo(),
                        back.getJMSDestination(), back.getJMSDeliveryMode(), back.getJMSExpiration()));
    }

    @Test
    public void prioritiesAreKeptAndUrgentMessagesOvertake() throws JMSException {
        MessageProducer producer = receiving.createProducer(queue);
        for (int priority = 0; priority < 10; priority++) {
            producer.send(receiving.createTextMessage("" + priority), DeliveryMode.PERSISTENT, priority, 0);
        }
        MessageConsumer consumer = receiving.createConsumer(queue);
        List<Integer> order = new ArrayList<>();
        for (int count = 0; count < 10; count++) {
            Message message = next(consumer);
            assertEquals("" + message.getJMSPriority(), message.getBody(String.class));
            order.add(message.getJMSPriority());
        }
        assertEquals(List.of(9, 5, 4, 2, 0), order.stream().filter(Set.of(0, 2, 4, 5, 9)::contains).toList());
    }

    @Test
    public void messageWaitsForItsDelayAndEndsWithItsTimeToLive() throws JMSException {
        MessageProducer producer = sending.createProducer(remoteQueue);
        producer.send(sending.createTextMessage("expires"), DeliveryMode.PERSISTENT, 4, 100);
        Queue clock = new JmsQueue("clock" + name);
        MessageProducer delaying = sending.createProducer(new JmsQueue("clock" + name + SITE));
        delaying.setDeliveryDelay(700);
        Message delayed = sending.createTextMessage("delayed");
        delaying.send(delayed);
        assertEquals(delayed.getJMSDeliveryTime(), next(receiving.createConsumer(clock)).getJMSDeliveryTime());
        assertTrue(System.currentTimeMillis() >= delayed.getJMSDeliveryTime() - 5);
        Message lasts = sending.createTextMessage("lasts");
        producer.send(lasts, DeliveryMode.NON_PERSISTENT, 4, 3_600_000);
        Message back = next(receiving.createConsumer(queue));
        assertEquals(List.of("lasts", DeliveryMode.NON_PERSISTENT), List.of(back.getBody(String.class), back.getJMSDeliveryMode()));
        assertEquals(lasts.getJMSExpiration(), back.getJMSExpiration(), WAIT);
    }

    @Test
    public void groupStaysInOrderAmongSeveralConsumers() throws Exception {
        BlockingQueue<Integer> seen = new LinkedBlockingQueue<>();
        for (int count = 0; count < 3; count++) {
            consumers(AUTO_ACKNOWLEDGE).createConsumer(queue).setMessageListener(message -> {
                try {
                    seen.add(message.getIntProperty("number"));
                } catch (JMSException error) {
                    seen.add(-1);
                }
            });
        }
        MessageProducer producer = sending.createProducer(remoteQueue);
        for (int number = 0; number < 100; number++) {
            Message message = sending.createMessage();
            message.setStringProperty("JMSXGroupID", "one");
            message.setIntProperty("number", number);
            producer.send(message);
        }
        for (int number = 0; number < 100; number++) {
            assertEquals(number, (int) seen.take());
        }
    }

    @Test
    public void anonymousProducerReachesQueuesAndEverySubscriber() throws JMSException {
        List<MessageConsumer> subscribers = List.of(receiving.createConsumer(topic), receiving.createConsumer(topic));
        awaitSubscriptions();
        MessageProducer producer = sending.createProducer(null);
        producer.send(topic, sending.createTextMessage("news"));
        producer.send(remoteQueue, sending.createTextMessage("order"));
        expect(receiving.createConsumer(queue), "order");
        for (MessageConsumer subscriber : subscribers) {
            assertEquals(topic, next(subscriber).getJMSDestination());
        }
    }

    @Test
    public void repliesFindTemporaryAndPermanentDestinations() throws JMSException {
        MessageConsumer service = receiving.createConsumer(queue);
        for (Destination replyTo : List.of(sending.createTemporaryQueue(), sending.createTemporaryTopic(), new JmsQueue("r" + name))) {
            MessageConsumer replies = sending.createConsumer(replyTo);
            Message request = sending.createTextMessage("question");
            request.setJMSReplyTo(replyTo);
            sending.createProducer(remoteQueue).send(request);
            Message received = next(service);
            for (String part : List.of("first", "second")) {
                Message reply = receiving.createTextMessage(part);
                reply.setJMSCorrelationID(received.getJMSMessageID());
                receiving.createProducer(received.getJMSReplyTo()).send(reply);
                Message back = next(replies);
                assertEquals(List.of(part, request.getJMSMessageID()), List.of(back.getBody(String.class), back.getJMSCorrelationID()));
            }
            assertNull(replies.receiveNoWait());
        }
    }

    @Test
    public void durableSubscriptionCollectsUntilItIsChangedOrEnded() throws JMSException {
        Connection first = connect("consumers", "", name);
        first.createSession().createDurableConsumer(topic, "audit");
        first.close();
        awaitSubscriptions();
        send(sending, topic, "a", "b");
        Session session = connect("consumers", "", name).createSession();
        MessageConsumer consumer = session.createDurableConsumer(topic, "audit");
        expect(consumer, "a", "b");
        assertThrows(JMSException.class, () -> session.unsubscribe("audit"));
        consumer.close();

        send(receiving, topic, "lost with the old selector");
        consumer = session.createDurableConsumer(topic, "audit", "colour IS NULL", false);
        send(receiving, topic, "c");
        expect(consumer, "c");
        consumer.close();
        session.unsubscribe("audit");
        assertThrows(InvalidDestinationException.class, () -> session.unsubscribe("audit"));
        send(receiving, topic, "lost with the subscription");
        assertNull(session.createDurableConsumer(topic, "audit").receiveNoWait());
    }

    @Test
    public void sharedSubscriptionGivesEachMessageToOneConsumer() throws JMSException {
        for (boolean isDurable : List.of(false, true)) {
            List<Session> sessions = new ArrayList<>();
            List<MessageConsumer> consumers = new ArrayList<>();
            for (int count = 0; count < 2; count++) {
                Session session = connect("consumers", "?jms.prefetchPolicy.all=0", null).createSession();
                sessions.add(session);
                consumers.add(isDurable ? session.createSharedDurableConsumer(topic, name) : session.createSharedConsumer(topic, name));
            }
            awaitSubscriptions();
            send(sending, topic, "0", "1", "2", "3");
            for (int number = 0; number < 4; number++) {
                expect(consumers.get(number % 2), "" + number);
            }
            consumers.get(0).close();
            consumers.get(1).close();
            if (isDurable) {
                sessions.get(0).unsubscribe(name);
            }
        }
    }

    @Test
    public void temporaryTopicIsHiddenFromOtherConnections() throws JMSException {
        assumeFalse("Artemis leaves this to the client", IS_ARTEMIS);
        Topic temporary = receiving.createTemporaryTopic();
        Session other = consumers(AUTO_ACKNOWLEDGE);
        assertThrows(JMSException.class, () -> other.createConsumer(new JmsTopic(temporary.getTopicName())));
        MessageConsumer everything = other.createConsumer(new JmsTopic("#"));
        send(receiving, temporary, "private");
        send(receiving, topic, "public");
        expect(everything, "public");
    }

    @Test
    public void clientIdIsUnique() throws JMSException {
        Connection first = connect("consumers", "", name);
        assertThrows(InvalidClientIDException.class, () -> connect("consumers", "", name));
        first.close();
        connect("consumers", "", name);
    }

    @Test
    public void subscriberCanLeaveOutItsOwnConnection() throws JMSException {
        MessageConsumer consumer = receiving.createConsumer(topic, null, true);
        awaitSubscriptions();
        send(receiving, topic, "own");
        send(sending, topic, "other");
        expect(consumer, "other");
    }

    @Test
    public void selectorsFollowTheTypesOfProperties() throws JMSException {
        Map<String, Boolean> selectors = new LinkedHashMap<>();
        for (String selector : List.of("n = 7", "n = 7.0", "digits = '7'", "ok", "ok = TRUE AND n BETWEEN 1 AND 9", "missing IS NULL",
                "n > 5 OR missing = 1", "city LIKE 'O_l%'", "city IN ('Oslo', 'Rome')",  "JMSType = 'order'",
                "JMSCorrelationID = 'it''s'",  "price * 2 = 3")) {
            selectors.put(selector, true);
        }
        for (String selector : List.of("digits = 7", "n = '7'", "missing <> 1", "NOT (missing = 1)", "City = 'Oslo'", "city = 'oslo'",
                "missing NOT IN ('a')", "n NOT BETWEEN 1 AND 9")) {
            selectors.put(selector, false);
        }
        Map<String, MessageConsumer> subscribers = new HashMap<>();
        for (String selector : selectors.keySet()) {
            subscribers.put(selector, receiving.createConsumer(topic, "(" + selector + ") OR last"));
        }
        awaitSubscriptions();
        Message message = sending.createTextMessage("match");
        message.setIntProperty("n", 7);
        message.setStringProperty("digits", "7");
        message.setBooleanProperty("ok", true);
        message.setStringProperty("city", "Oslo");
        message.setDoubleProperty("price", 1.5);
        message.setJMSType("order");
        message.setJMSCorrelationID("it's");
        Message last = sending.createTextMessage("last");
        last.setBooleanProperty("last", true);
        MessageProducer producer = sending.createProducer(null);
        
        for (Destination to : List.of(topic, remoteQueue)) {
            producer.send(to, message);
            producer.send(to, last);
        }
        for (var selector : selectors.entrySet()) {
            assertEquals(selector.getKey(), selector.getValue() ? "match" : "last", next(subscribers.get(selector.getKey())).getBody(String.class));
        }
        expect(receiving.createConsumer(queue, "JMSMessageID = '" + last.getJMSMessageID() + "'"), "last");
        assertNull(receiving.createConsumer(queue, "n = 8").receiveNoWait());
        expect(receiving.createConsumer(queue, "n = 7"), "match");
    }

    @Test
    public void browserShowsMessagesAndLeavesThem() throws JMSException {
        assumeFalse(IS_ARTEMIS);
        List<String> texts = new ArrayList<>();
        MessageProducer producer = receiving.createProducer(queue);
        for (int number = 0; number < 250; number++) {
            texts.add("" + number);
            Message message = receiving.createTextMessage("" + number);
            message.setIntProperty("number", number);
            producer.send(message);
        }
        for (String selector : Arrays.asList(null, "number < 3")) {
            List<String> browsed = new ArrayList<>();
            QueueBrowser browser = connect("consumers", "?jms.prefetchPolicy.all=100", null).createSession().createBrowser(queue, selector);
            for (Object message : Collections.list((Enumeration<?>) browser.getEnumeration())) {
                browsed.add(((Message) message).getBody(String.class));
            }
            assertEquals(selector == null ? texts : texts.subList(0, 3), browsed);
        }
        assertEquals("0 1", attempt(receiving.createConsumer(queue)));
    }

    @Test
    public void receiveWithoutWaitingNeverMissesAMessage() throws JMSException {
        assumeFalse(IS_ARTEMIS);
        Session producing = consumers(AUTO_ACKNOWLEDGE);
        for (String prefetch : List.of("0", "1", "1000")) {
            Session session = connect("consumers", "?jms.prefetchPolicy.all=" + prefetch, null).createSession();
            try (MessageConsumer consumer = session.createConsumer(queue)) {
                for (int round = 0; round < 100; round++) {
                    assertNull(consumer.receiveNoWait());
                    send(producing, queue, "" + round);
                    assertEquals("" + round, (round % 2 == 0 ? consumer.receiveNoWait() : consumer.receive(1)).getBody(String.class));
                }
            }
        }
    }

    @Test
    public void acknowledgedMessagesAreGoneAndPrefetchedOnesAreNew() throws JMSException {
        for (int mode : new int[] {AUTO_ACKNOWLEDGE, DUPS_OK_ACKNOWLEDGE, CLIENT_ACKNOWLEDGE}) {
            send(receiving, queue, "a", "b");
            for (String expected : List.of("a 1", "b 1")) {
                try (Session session = consumers(mode)) {
                    Message message = next(session.createConsumer(queue));
                    assertEquals(expected, message.getBody(String.class) + " " + message.getIntProperty("JMSXDeliveryCount"));
                    message.acknowledge();
                }
            }
        }
        assertNull(receiving.createConsumer(queue).receiveNoWait());
    }

    @Test
    public void unacknowledgedMessagesComeAgainInOrder() throws JMSException {
        send(sending, remoteQueue, "a", "b", "c");
        Session session = consumers(CLIENT_ACKNOWLEDGE);
        MessageConsumer consumer = session.createConsumer(queue);
        assertEquals(List.of("a 1", "b 1"), List.of(attempt(consumer), attempt(consumer)));
        session.recover();
        assertEquals(List.of("a again 2", "b again 2"), List.of(attempt(consumer), attempt(consumer)));
        session.close();
        consumer = receiving.createConsumer(queue);
        assertEquals(List.of("a again 2", "b again 2", "c 1"), List.of(attempt(consumer), attempt(consumer), attempt(consumer)));
    }

    @Test
    public void transactionTakesEffectAtItsCommitOrNotAtAll() throws JMSException {
        Queue output = new JmsQueue("out" + name);
        MessageConsumer outputs = receiving.createConsumer(output);
        send(sending, remoteQueue, "a", "b", "c");
        Session session = consumers(SESSION_TRANSACTED);
        MessageConsumer consumer = session.createConsumer(queue);
        expect(consumer, "a", "b");
        send(session, output, "rolled back");
        session.rollback();
        assertEquals(List.of("a again 2", "b again 2"), List.of(attempt(consumer), attempt(consumer)));
        send(session, output, "committed");
        assertNull(outputs.receiveNoWait());
        session.commit();
        expect(outputs, "committed");
        assertEquals("c 1", attempt(consumer));
        session.close();
        assertEquals("c again 2", attempt(receiving.createConsumer(queue)));
    }

    @Test
    public void transactionHoldsThousandsOfMessagesAndMegabytes() throws JMSException {
        String[] texts = new String[3000];
        Arrays.setAll(texts, number -> number + "x".repeat(number == 7 ? 2_000_000 : 2000));
        Session producing = connect("producers", "", null).createSession(SESSION_TRANSACTED);
        send(producing, remoteQueue, texts);
        producing.commit();
        Session consuming = consumers(SESSION_TRANSACTED);
        expect(consuming.createConsumer(queue), texts);
        consuming.commit();
        consuming.close();
        assertNull(receiving.createConsumer(queue).receiveNoWait());
    }
}
