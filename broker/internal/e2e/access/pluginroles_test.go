package access

import (
	"testing"
)

func TestEachRoleOnEachCommandOfAPlugin(t *testing.T) {}
