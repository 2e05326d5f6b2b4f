# Builds the programs for the CORBA tests and benchmark in the current folder: make -f THIS_FILE
VPATH := $(dir $(MAKEFILE_LIST))
CXXFLAGS := -std=c++17 -O1 -Wall -Wextra -Werror -pthread -isystem .

ledger: ledger.cc ledgerSK.o
	$(CXX) $(CXXFLAGS) -o $@ $^ -lomniORB4 -lomnithread

ledgerSK.o: ledger.idl
	omniidl -bcxx $<
	$(CXX) $(CXXFLAGS) -w -c ledgerSK.cc

# Debian's package would start a name server for the whole machine, so it is only unpacked.
omniNames:
	apt-get download -qq omniorb-nameserver
	dpkg-deb --extract omniorb-nameserver_*.deb nameserver
	cp nameserver/usr/bin/omniNames $@
