package authz_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
)

func TestRatesAreParsedStrictly(t *testing.T) {
	rates, err := authz.ParseRates([]string{"1/s", "60/m", "100/h", "1000000000/d"})
	if got := fmt.Sprint(rates, err); got != "[1/s 60/m 100/h 1000000000/d] <nil>" {
		t.Errorf("got %s", got)
	}
	for _, bad := range []string{
		"", "60", "/m", "60/", "0/m", "-1/m", "+1/m", "060/m", "1.5/m", "60/w", "60/M", "60/5m", "60/m/s", " 60/m",
		"1000000001/d", "99999999999999999999/d",
	} {
		if _, err := authz.ParseRates([]string{bad}); !strings.Contains(fmt.Sprint(err), "is not a rate limit") {
			t.Errorf("%q: %v", bad, err)
		}
	}
	if _, err := authz.ParseRates([]string{"1/m", "1/d", "2/m"}); !strings.Contains(fmt.Sprint(err), "1/m and 2/m") {
		t.Errorf("two limits of one period: %v", err)
	}
}
