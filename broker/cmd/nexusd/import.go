package main

import (
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/api"
)

func importCommand(*api.Client) *cobra.Command { return group("import", "") }
