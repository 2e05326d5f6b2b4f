// A CORBA server and its client, which know nothing of waypost.
//
// - `ledger serve` prints the references of "Ledger" and of "Old", which forwards to it, and then each call.
// - `ledger REFERENCE STEP...` runs each step, and prints its result.
// - `ledger REFERENCE measure CALLERS SECONDS` prints the microseconds that each call took.

#include <atomic>
#include <chrono>
#include <iostream>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "ledger.hh"

namespace {

using Clock = std::chrono::steady_clock;

template <typename... Parts> void say(const Parts &...parts) {
    static std::mutex output;
    const std::lock_guard<std::mutex> turn(output);
    (std::cout << ... << parts) << std::endl;
}

class Ledger : public POA_Bank::Ledger {
  public:
    CORBA::Double post(const char *account, CORBA::Double amount) override {
        const std::lock_guard<std::mutex> turn(books);
        say("post ", account, " ", amount);
        double &balance = balances[account];
        if (balance + amount < 0) {
            throw Bank::Overdrawn(account, balance);
        }
        return balance += amount;
    }

    CORBA::WChar *greet(const CORBA::WChar *name) override {
        return CORBA::wstring_dup((L"Привет, " + std::wstring(name)).c_str());
    }

    CORBA::ULong weigh(const char *text) override { return std::string(text).size(); }

    Bank::Amounts *doubled(const Bank::Amounts &amounts) override {
        auto *result = new Bank::Amounts(amounts);
        for (CORBA::ULong at = 0; at < amounts.length(); at++) {
            (*result)[at] *= 2;
        }
        return result;
    }

    void note(CORBA::Long number) override { say("note ", number); }

    void hold() override {
        say("hold");
        if (!has_held.exchange(true)) {
            std::this_thread::sleep_for(std::chrono::hours(1));
        }
    }

  private:
    std::mutex books;
    std::map<std::string, double> balances;
    std::atomic<bool> has_held{false};
};

class Moved : public Ledger {
  public:
    explicit Moved(CORBA::Object_ptr place) : place(CORBA::Object::_duplicate(place)) {}

    CORBA::Boolean _dispatch(omniCallHandle &) override {
        throw omniORB::LOCATION_FORWARD(CORBA::Object::_duplicate(place), false);
    }

  private:
    CORBA::Object_var place;
};

void serve(CORBA::ORB_ptr orb) {
    // This POA uses the object keys that it is given, so references stay valid when the server restarts.
    const CORBA::Object_var adapter = orb->resolve_initial_references("omniINSPOA");
    const PortableServer::POA_var poa = PortableServer::POA::_narrow(adapter);
    PortableServer::POAManager_var(poa->the_POAManager())->activate();
    const auto offer = [&](const char *key, PortableServer::Servant servant) {
        const PortableServer::ObjectId_var id = PortableServer::string_to_ObjectId(key);
        poa->activate_object_with_id(id, servant);
        CORBA::Object_var object = poa->id_to_reference(id);
        say(CORBA::String_var(orb->object_to_string(object)).in());
        return object;
    };
    offer("Old", new Moved(offer("Ledger", new Ledger)));
    orb->run();
}

bool doubles(Bank::Ledger_ptr ledger, CORBA::ULong count, double first) {
    Bank::Amounts amounts;
    amounts.length(count);
    for (CORBA::ULong at = 0; at < count; at++) {
        amounts[at] = first + at / 3.0;
    }
    Bank::Amounts_var result = ledger->doubled(amounts);
    bool is_right = result->length() == count;
    for (CORBA::ULong at = 0; is_right && at < count; at++) {
        is_right = result[at] == 2 * amounts[at];
    }
    return is_right;
}

// Runs one step, which is `NAME` or `NAME:NUMBER`.
void take(Bank::Ledger_ptr ledger, const std::string &step) {
    const auto colon = step.find(':');
    const std::string word = step.substr(0, colon);
    const double number = colon == std::string::npos ? 0 : std::stod(step.substr(colon + 1));
    if (word == "post") {
        say("balance ", ledger->post("ada", number));
    } else if (word == "greet") {
        const CORBA::WString_var greeting = ledger->greet(L"世界");
        say(greeting.in() == std::wstring(L"Привет, 世界") ? "greeted" : "garbled");
    } else if (word == "weigh") {
        say(ledger->weigh("Grüße"), " bytes");
    } else if (word == "doubled") {
        say(doubles(ledger, static_cast<CORBA::ULong>(number), 0.1) ? "doubled" : "garbled");
    } else if (word == "notes") {
        for (CORBA::Long each = 0; each < number; each++) {
            ledger->note(each);
        }
    } else if (word == "hold") {
        ledger->hold();
        say("held");
    } else {
        throw std::invalid_argument("there is no step " + step);
    }
}

void take_each(Bank::Ledger_ptr ledger, const std::vector<std::string> &steps) {
    for (const std::string &step : steps) {
        try {
            take(ledger, step);
        } catch (const Bank::Overdrawn &overdrawn) {
            say("overdrawn ", overdrawn.account.in(), " ", overdrawn.balance);
        } catch (const CORBA::SystemException &exception) {
            const char *const completions[] = {"YES", "NO", "MAYBE"};
            say(exception._name(), " ", completions[exception.completed()]);
        }
    }
}

// Each caller makes its next call when it has checked the reply to its last. An exception ends the process.
void measure(Bank::Ledger_ptr ledger, std::size_t callers, double seconds) {
    using Microseconds = std::chrono::duration<double, std::micro>;
    const auto end = Clock::now() + std::chrono::duration<double>(seconds);
    std::vector<std::vector<double>> times(callers);
    std::vector<std::thread> threads;
    for (std::size_t caller = 0; caller < callers; caller++) {
        threads.emplace_back([&, caller] {
            for (auto start = Clock::now(); start < end; start = Clock::now()) {
                if (!doubles(ledger, 32, static_cast<double>(caller + callers * times[caller].size()))) {
                    throw std::runtime_error("a caller got a reply that is not its own");
                }
                times[caller].push_back(Microseconds(Clock::now() - start).count());
            }
        });
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
    for (const auto &own : times) {
        for (const double time : own) {
            std::cout << time << '\n';
        }
    }
}

} // namespace

int main(int argc, char **argv) {
    const CORBA::ORB_var orb = CORBA::ORB_init(argc, argv);
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.at(0) == "serve") {
        serve(orb);
    } else {
        const CORBA::Object_var object = orb->string_to_object(words[0].c_str());
        const Bank::Ledger_var ledger = Bank::Ledger::_narrow(object);
        if (words.at(1) == "measure") {
            measure(ledger, std::stoul(words.at(2)), std::stod(words.at(3)));
        } else {
            take_each(ledger, {words.begin() + 1, words.end()});
        }
    }
    orb->destroy();
}
