package web

import (
	"net/http"
	"os"
	"regexp"
	"testing"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
)

func TestAPluginsRouteGivesEachCodeTheBrokersStatus(t *testing.T) {
	for _, path := range []string{"../../../../internal/fault/fault.go", "../../../../sdk/protocol/errors.go"} {
		source, err := os.ReadFile(path)
		codes := regexp.MustCompile(`= "([A-Z_]+)"`).FindAllSubmatch(source, -1)
		if err != nil || len(codes) == 0 {
			t.Fatalf("no code in %s: %v", path, err)
		}
		for _, match := range codes {
			code := string(match[1])
			ofBroker, ofPlugin := Status(fault.Code(code)), sdk.Status(sdk.Errorf(code, ""))
			if ofBroker != ofPlugin || protocol.Status(code) == 0 {
				t.Errorf("%s is %d from the broker and %d from a plugin", code, ofBroker, ofPlugin)
			}
		}
	}
	if Status(fault.Unauthorized) != http.StatusUnauthorized ||
		Status(fault.Unavailable) != http.StatusServiceUnavailable {
		t.Error("the table is wrong")
	}
}
