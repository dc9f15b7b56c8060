package wire

import (
	"fmt"
	"net/netip"
	"testing"
)

func TestAddressFamiliesTakeTurns(t *testing.T) {
	var addresses []netip.Addr
	for _, text := range []string{"::1", "::2", "::3", "::ffff:127.0.0.1", "127.0.0.2"} {
		addresses = append(addresses, netip.MustParseAddr(text))
	}
	if got := fmt.Sprint(alternateFamilies(addresses)); got != "[::1 127.0.0.1 ::2 127.0.0.2 ::3]" {
		t.Error(got)
	}
}
