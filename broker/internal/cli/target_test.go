package cli

import (
	"fmt"
	"testing"
)

func TestABrokersURLAsPeopleTypeIt(t *testing.T) {
	const origin = "https://nexus.example.com"
	for typed, want := range map[string]string{
		"nexus.example.com": origin, "\tHTTPS://Nexus.Example.COM:443//\r": origin, "nexus.example.com/MCP/": origin,
		origin + "/console": origin, origin + "/console/sign-in?next=%2Fconsole#top": origin,
		origin + "/nodes/nas/files/mcp": origin, "nexus.example.com:8443/mcp": origin + ":8443",
		"HTTP://LOCALHOST:80/v1": "http://localhost", "http://[::1]:8080/console/": "http://[::1]:8080",

		"": "", origin + "/consoles": "", origin + "/nexus/console": "", origin + "?to=/mcp": "",
		"http://nexus.example.com/mcp": "", "https://ada:secret@nexus.example.com/mcp": "", "ftp://nexus/mcp": "",
	} {
		address, err := parseBrokerURL(typed)
		if (err != nil) != (want == "") || err == nil && fmt.Sprint(address) != want {
			t.Errorf("%q gives %v and %v, want %q", typed, address, err, want)
		}
	}
}

func TestNoFolderOutranksALoginOnWindows(t *testing.T) {
	dir := t.TempDir()
	if mayHoldBroker("windows", dir) || !mayHoldBroker("linux", dir) || mayHoldBroker("linux", dir+"/missing") {
		t.Error("a folder counts only if it exists, on a system that runs brokers")
	}
}
